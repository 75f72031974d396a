#include "frontend/http/openai_request.h"

#include <charconv>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "frontend/api/json_field.h"
#include "frontend/api/random.h"
#include "frontend/http/chat_fields.h"
#include "frontend/http/constraint_fields.h"
#include "frontend/http/unimplemented_fields.h"
#include "frontend/requests/prepare.h"
#include "frontend/requests/sampling.h"
#include "frontend/requests/sampling_defaults.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

constexpr int kDefaultCompletionTokens = 16;
// Every chunk of a stream repeats it.
constexpr size_t kMaxRequestIdBytes = 256;

void ReadTokens(const JsonField& list, google::protobuf::RepeatedField<int32_t>& out) {
  const std::vector<int32_t> tokens = list.AsList<int32_t>();
  out.Add(tokens.begin(), tokens.end());
}

void ReadLogitBias(const JsonField& biases, v1::Sampling& sampling) {
  biases.ForEachMember([&](std::string_view key, const JsonField& bias) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.begin(), key.end(), token);
    if (error != std::errc() || end != key.end()) biases.Refuse("must map token ids to numbers");
    (*sampling.mutable_logit_bias())[token] = bias.Required().As<float>().value_or(0);
  });
}

void ReadStops(const JsonField& body, v1::Sampling& sampling) {
  if (const JsonField stop = body.FirstGiven({"stop", "stop_sequences", "stop_strings"});
      stop.is_string()) {
    sampling.add_stop(stop.As<std::string>().value_or(""));
  } else if (const size_t count = stop.CountItems(); count > kMaxStopStrings) {
    stop.Refuse(fmt::format("may have {} strings, not {}", kMaxStopStrings, count));
  } else {
    for (std::string& text : stop.AsList<std::string>()) sampling.add_stop(std::move(text));
  }
  ReadTokens(body["stop_token_ids"], *sampling.mutable_stop_token_ids());
  sampling.set_include_stop_str_in_output(
      body["include_stop_str_in_output"].As<bool>().value_or(false));
  sampling.set_ignore_eos(body["ignore_eos"].As<bool>().value_or(false));
  sampling.set_min_tokens(
      body.FirstGiven({"min_tokens", "min_new_tokens"}).As<int32_t>().value_or(0));
  // To llama.cpp, -1 is no limit.
  const int32_t predicted =
      body.FirstGiven({"n_predict", "num_predict"}).As<int32_t>().value_or(-1);
  if (predicted != -1) sampling.set_max_tokens(predicted);
  const JsonField most = body.FirstGiven(
      {"max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"});
  if (const auto value = most.As<int32_t>()) sampling.set_max_tokens(*value);
}

void ReadSampling(const JsonField& body, v1::Sampling& sampling) {
  if (const auto value = body["repeat_penalty"].As<float>())
    sampling.set_repetition_penalty(*value);
  ReadDistribution(body, sampling);
  if (body["do_sample"].As<bool>() == false) sampling.set_temperature(0);
  if (const auto value = body.FirstGiven({"n", "n_cmpl"}).As<int32_t>()) sampling.set_n(*value);
  if (const auto value = body.FirstGiven({"seed", "sampling_seed", "random_seed"}).As<int64_t>())
    sampling.set_seed(*value);
  if (const auto value = body["prompt_logprobs"].As<int32_t>()) {
    sampling.set_prompt_logprobs(*value);
  }
  ReadLogitBias(body["logit_bias"], sampling);
  ReadStops(body, sampling);
}

template <typename Holder>
void ReadPrompt(const JsonField& prompt, Holder& out) {
  if (prompt.is_string()) return out.set_text(prompt.As<std::string>().value_or(""));
  if (!prompt.is_list()) return prompt.Mistyped("a string or a list of tokens");
  ReadTokens(prompt, *out.mutable_tokens()->mutable_ids());
}

void ReadCompletionRequest(const JsonField& body, v1::GenerateRequest& request) {
  v1::Sampling& sampling = *request.mutable_sampling();
  if (!sampling.has_max_tokens()) sampling.set_max_tokens(kDefaultCompletionTokens);
  if (const auto value = body["logprobs"].As<int32_t>()) sampling.set_logprobs(*value);
  for (const char* name : {"tools", "messages", "documents"}) {
    if (!body[name].IsAbsentOrAmong("[[]]")) body[name].Refuse("is only for chat");
  }

  const JsonField prompt = body["prompt"].Required();
  if (!prompt.front().is_string() && !prompt.front().is_list()) return ReadPrompt(prompt, request);
  if (const size_t count = prompt.CountItems(); count > kMaxChoicesPerCall) {
    return prompt.Refuse(fmt::format("is a batch of {}, but a request may have {} choices", count,
                                     kMaxChoicesPerCall));
  }
  prompt.ForEachItem(
      [&](const JsonField& item) { ReadPrompt(item, *request.mutable_batch()->add_prompts()); });
}

void ReadChatRequest(const JsonField& body, v1::GenerateRequest& request) {
  const int32_t top_logprobs = body["top_logprobs"].As<int32_t>().value_or(0);
  if (body["logprobs"].As<bool>().value_or(false)) {
    request.mutable_sampling()->set_logprobs(top_logprobs);
  } else if (top_logprobs != 0) {
    body["top_logprobs"].Refuse("needs logprobs to be true");
  }
  ReadChat(body, *request.mutable_chat());
  if (!body["prompt"].IsAbsentOrAmong(R"([""])")) body["prompt"].Refuse("is only for completions");
}

// SGLang's extra_key divides its cache too. The length keeps the two apart.
std::string ReadCacheSalt(const JsonField& body) {
  const std::optional<std::string> salt = body["cache_salt"].As<std::string>();
  if (salt == "") body["cache_salt"].Refuse("is empty");
  const std::string extra = body["extra_key"].As<std::string>().value_or("");
  if (extra.empty()) return salt.value_or("");
  return fmt::format("{}:{}{}", extra.size(), extra, salt.value_or(""));
}

ResponseOptions ReadResponseOptions(const JsonField& body, OpenAiRoute route,
                                    const v1::GenerateRequest& request) {
  const JsonField stream = body["stream_options"];
  const bool include_usage = stream["include_usage"].As<bool>().value_or(false);
  return {.route = route,
          .stream = body["stream"].As<bool>().value_or(false),
          .include_usage = include_usage,
          .usage_in_every_chunk =
              stream["continuous_usage_stats"].As<bool>().value_or(false) && include_usage,
          .echo = request.echo(),
          .logprobs = request.sampling().has_logprobs(),
          .prompt_logprobs = request.sampling().has_prompt_logprobs(),
          .token_ids = request.return_prompt_token_ids(),
          .tokens_as_ids = body["return_tokens_as_token_ids"].As<bool>().value_or(false)};
}

std::string ReadId(const JsonField& body, OpenAiRoute route, std::string_view header) {
  const JsonField field = body["request_id"];
  const std::string id =
      header.empty() ? field.As<std::string>().value_or("") : text::ToValidUtf8(header);
  if (id.size() > kMaxRequestIdBytes) {
    field.Refuse(fmt::format("or X-Request-Id may have {} bytes", kMaxRequestIdBytes));
  }
  const std::string prefix = route == OpenAiRoute::kChat ? "chatcmpl-" : "cmpl-";
  return id.empty() ? RandomId(prefix) : prefix + id;
}

// What generating and tokenizing have in common.
template <typename Request>
void ReadCommonFields(const JsonField& body, Request& request) {
  RefuseUnimplemented(body);
  request.set_model(body["model"].As<std::string>().value_or(""));
  if (const auto add = body["add_special_tokens"].As<bool>()) request.set_add_special_tokens(*add);
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(std::optional<OpenAiRoute> given_route,
                                                 std::string_view body,
                                                 std::string_view request_id) {
  OpenAiRequest parsed;
  v1::GenerateRequest& request = parsed.generate;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    const OpenAiRoute route = given_route.value_or(
        fields["messages"].given() ? OpenAiRoute::kChat : OpenAiRoute::kCompletions);
    ReadCommonFields(fields, request);
    ReadSampling(fields, *request.mutable_sampling());
    route == OpenAiRoute::kChat ? ReadChatRequest(fields, request)
                                : ReadCompletionRequest(fields, request);
    *request.mutable_constraint() = ReadConstraint(fields);
    request.set_request_id(ReadId(fields, route, request_id));
    request.set_cache_salt(ReadCacheSalt(fields));
    request.set_priority(fields["priority"].As<int64_t>().value_or(0));
    request.set_echo(fields["echo"].As<bool>().value_or(false));
    request.set_return_prompt_token_ids(fields["return_token_ids"].As<bool>().value_or(false));
    if (const auto kept = fields["truncate_prompt_tokens"].As<int32_t>()) {
      request.set_truncate_prompt_tokens(*kept);
    }
    parsed.response = ReadResponseOptions(fields, route, request);
  }));
  return parsed;
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    ReadCommonFields(fields, request);
    request.set_return_token_strings(fields["return_token_strs"].As<bool>().value_or(false));
    if (fields["messages"].given()) return ReadChat(fields, *request.mutable_chat());
    request.set_text(fields["prompt"].Required().As<std::string>().value_or(""));
  }));
  return request;
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body) {
  v1::DetokenizeRequest request;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    request.set_model(fields["model"].As<std::string>().value_or(""));
    ReadTokens(fields["tokens"].Required(), *request.mutable_token_ids());
  }));
  return request;
}

}  // namespace conclave::frontend
