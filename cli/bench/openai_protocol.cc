#include "cli/bench/openai_protocol.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::cli {
namespace {

constexpr size_t kMaxEventBytes = 16 << 20;
constexpr int64_t kMaxCount = 1 << 26;

// Null wherever a server sends another shape than the expected one.
const Json& At(const Json& value, const char* key) {
  static const Json missing;
  const auto found = value.find(key);
  return found == value.end() ? missing : *found;
}

const Json& First(const Json& list) {
  return list.is_array() && !list.empty() ? list.front() : At(Json(), "");
}

std::optional<int64_t> CountOf(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMaxCount) return std::nullopt;
  return value.get<int64_t>();
}

bool IsFilled(const Json& value) {
  return value.is_string() ? !value.get_ref<const std::string&>().empty()
                           : value.is_array() && !value.empty();
}

// A role alone, which many servers send before they have computed anything, is no output.
bool HasOutput(const Json& choice) {
  const Json& delta = At(choice, "delta");
  return IsFilled(At(choice, "text")) || IsFilled(At(choice, "token_ids")) ||
         IsFilled(At(delta, "content")) || IsFilled(At(delta, "reasoning")) ||
         IsFilled(At(delta, "reasoning_content")) || IsFilled(At(delta, "tool_calls"));
}

std::string Dump(const OrderedJson& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json ParseOrNull(std::string_view text) { return ParseJson(text).value_or(Json()); }

bool Chats(const BenchFlags& flags) {
  return flags.backend == "openai-chat" || flags.endpoint.ends_with("chat/completions") ||
         !flags.conversations.empty();
}

std::string WithCommonFields(const BenchFlags& flags, const std::string& model, OrderedJson body) {
  body["model"] = model;
  body["stream"] = true;
  body["stream_options"] = {{"include_usage", true}, {"continuous_usage_stats", true}};
  if (flags.ignore_eos) body["ignore_eos"] = true;
  if (flags.temperature) body["temperature"] = *flags.temperature;
  if (!flags.extra_body.empty()) {
    body.merge_patch(ParseOrderedJson(flags.extra_body).value_or(OrderedJson()));
  }
  return Dump(body);
}

}  // namespace

std::string GenerationPath(const BenchFlags& flags) {
  if (flags.endpoint.empty()) {
    return Chats(flags) ? "/v1/chat/completions" : "/v1/completions";
  }
  const std::string path = flags.endpoint.starts_with('/') ? flags.endpoint : "/" + flags.endpoint;
  // The pool takes this ending off the base.
  const bool base_has_version = flags.base_url.ends_with("/v1") || flags.base_url.ends_with("/v1/");
  return base_has_version && !path.starts_with("/v1/") ? "/v1" + path : path;
}

std::string GenerationBody(const BenchFlags& flags, const std::string& model,
                           const std::string& prompt, int max_tokens) {
  if (!Chats(flags)) {
    return WithCommonFields(flags, model, {{"prompt", prompt}, {"max_tokens", max_tokens}});
  }
  OrderedJson chat;
  chat["messages"].push_back({{"role", "user"}, {"content", prompt}});
  return ChatBody(flags, model, std::move(chat), max_tokens);
}

std::string ChatBody(const BenchFlags& flags, const std::string& model, OrderedJson chat,
                     int max_tokens) {
  chat["max_completion_tokens"] = max_tokens;
  return WithCommonFields(flags, model, std::move(chat));
}

std::string TokenizeBody(const std::string& model, const std::string& text) {
  return Dump({{"model", model}, {"prompt", text}});
}

std::optional<std::string> FirstModelIn(std::string_view list) {
  const Json models = ParseOrNull(list);
  const Json& id = At(First(At(models, "data")), "id");
  return id.is_string() ? std::optional(id.get<std::string>()) : std::nullopt;
}

std::optional<int> TokenCountIn(std::string_view reply) {
  return CountOf(At(ParseOrNull(reply), "count"));
}

std::string ErrorInBody(std::string_view body) {
  const Json reply = ParseOrNull(body);
  const Json& error = At(reply, "error");
  for (const Json* message : {&At(error, "message"), &error, &At(reply, "message")}) {
    if (message->is_string()) return Printable(message->get<std::string>());
  }
  return Printable(body, 200);
}

void StreamReader::Read(std::string_view bytes, double time) {
  for (size_t end = 0; (end = bytes.find('\n')) != bytes.npos; bytes.remove_prefix(end + 1)) {
    line_ += bytes.substr(0, end);
    ReadLine(line_, time);
    line_.clear();
  }
  line_ += bytes;
  if (line_.size() + data_.size() > kMaxEventBytes) {
    Fail(fmt::format("an event is larger than {}", PrintableBytes(kMaxEventBytes)));
    line_.clear();
    data_.clear();
  }
}

void StreamReader::ReadLine(std::string_view line, double time) {
  if (line.ends_with('\r')) line.remove_suffix(1);
  if (line.starts_with("data:")) {
    line.remove_prefix(line.starts_with("data: ") ? 6 : 5);
    if (!data_.empty()) data_ += '\n';
    data_ += line;
  } else if (line.empty() && !data_.empty()) {
    if (data_ != "[DONE]") ReadEvent(data_, time);
    data_.clear();
  }
}

void StreamReader::ReadEvent(std::string_view data, double time) {
  saw_event_ = true;
  const Json event = ParseOrNull(data);
  if (!event.is_object()) return Fail("an event is not a JSON object: " + Printable(data, 80));
  if (!At(event, "error").is_null() || At(event, "object") == "error") {
    return Fail("an error in the stream: " + ErrorInBody(data));
  }
  const Json& usage = At(event, "usage");
  const std::optional<int64_t> total = CountOf(At(usage, "completion_tokens"));
  if (total) {
    measurement_.has_usage = true;
    measurement_.output_tokens = *total;
    measurement_.input_tokens =
        CountOf(At(usage, "prompt_tokens")).value_or(measurement_.input_tokens);
    measurement_.cached_tokens = CountOf(At(At(usage, "prompt_tokens_details"), "cached_tokens"))
                                     .value_or(measurement_.cached_tokens);
  }
  const Json& choice = First(At(event, "choices"));
  if (choice.is_null()) return;
  CountTokens(HasOutput(choice), total, time);
  const Json& reason = At(choice, "finish_reason");
  saw_finish_reason_ |= IsFilled(reason);
  if (reason == "abort" || reason == "error") {
    Fail("the finish reason is " + reason.get<std::string>());
  }
}

// A server that gives its usage with the first token gives it with all. Others give a total at the
// end, which says nothing of when each token came.
void StreamReader::CountTokens(bool has_output, std::optional<int64_t> total, double time) {
  if (measurement_.chunks.empty()) measurement_.chunks_are_counted = total > 0;
  const bool counted = measurement_.chunks_are_counted && total;
  const int64_t tokens = counted ? *total - counted_tokens_ : int64_t{has_output};
  if (tokens <= 0) return;
  counted_tokens_ += tokens;
  measurement_.chunks.push_back({.time = time, .tokens = static_cast<int>(tokens)});
}

void StreamReader::End(const absl::Status& transfer, double time) {
  measurement_.ended = time;
  if (!transfer.ok()) Fail(std::string(Message(transfer)));
  Read("\n\n", time);
  if (!saw_event_) Fail("the reply is not a stream of events");
  if (!saw_finish_reason_) Fail("the stream ended with no finish reason");
  if (measurement_.chunks.empty()) Fail("the stream held no token");
  if (!measurement_.has_usage) measurement_.output_tokens = counted_tokens_;
}

void StreamReader::Fail(std::string reason) {
  if (measurement_.error.empty()) measurement_.error = std::move(reason);
}

}  // namespace conclave::cli
