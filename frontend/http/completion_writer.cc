#include "frontend/http/completion_writer.h"

#include <ctime>
#include <utility>

#include "frontend/http/logprobs.h"

namespace conclave::frontend {
namespace {

void WriteUsage(const v1::Usage& usage, JsonWriter& json) {
  json.Key("usage").BeginObject().Field("prompt_tokens", usage.prompt_tokens());
  json.Field("completion_tokens", usage.completion_tokens());
  json.Field("total_tokens", int64_t{usage.prompt_tokens()} + usage.completion_tokens());
  json.Key("prompt_tokens_details").BeginObject().Field("cached_tokens", usage.cached_tokens());
  json.EndObject().Key("completion_tokens_details").BeginObject();
  json.Field("reasoning_tokens", usage.reasoning_tokens()).EndObject().EndObject();
}

JsonWriter& WriteFinishReason(v1::FinishReason reason, JsonWriter& json) {
  switch (reason) {
    case v1::FINISH_REASON_STOP:
      return json.Value("stop");
    case v1::FINISH_REASON_LENGTH:
      return json.Value("length");
    case v1::FINISH_REASON_TOOL_CALLS:
      return json.Value("tool_calls");
    default:
      return json.Value(nullptr);
  }
}

JsonWriter& WriteStopReason(const v1::GenerateReply& reply, JsonWriter& json) {
  if (reply.has_stop_string()) return json.Value(reply.stop_string());
  if (reply.has_stop_token_id()) return json.Value(reply.stop_token_id());
  return json.Value(nullptr);
}

// Clients join every string of a call's pieces, so only the first may have the id and the name.
void WriteCall(const v1::ToolCall& call, bool streamed, JsonWriter& json) {
  const bool first = !call.id().empty();
  json.BeginObject();
  if (streamed) json.Field("index", call.index());
  if (first) json.Field("id", call.id()).Field("type", "function");
  json.Key("function").BeginObject();
  if (first) json.Field("name", call.name());
  json.Field("arguments", call.arguments()).EndObject().EndObject();
}

}  // namespace

CompletionWriter::CompletionWriter(const ResponseOptions& options, std::string id,
                                   std::string model_name)
    : options_(options),
      id_(std::move(id)),
      model_name_(std::move(model_name)),
      created_(std::time(nullptr)) {}

std::string CompletionWriter::Whole(std::span<const v1::GenerateReply> choices,
                                    const v1::Usage& usage) {
  JsonWriter json = Begin();
  for (const v1::GenerateReply& choice : choices) {
    Progress progress;
    WriteChoice(choice, progress, json);
  }
  json.EndList();
  if (chat()) WritePromptDetails(choices.front(), json);
  WriteUsage(usage, json);
  return json.EndObject().Take();
}

std::string CompletionWriter::Events(const v1::GenerateReply& reply) {
  std::string events;
  for (const std::string& chunk : OpenChoicesBefore(reply.index())) AppendEvent("", chunk, events);
  AppendEvent("", Chunk(reply), events);
  if (!reply.has_total_usage()) return events;
  if (options_.include_usage) AppendEvent("", UsageChunk(reply.total_usage()), events);
  AppendEvent("", "[DONE]", events);
  return events;
}

std::string CompletionWriter::ErrorEvents(const absl::Status& error) {
  std::string events;
  AppendEvent("", ErrorBody(error), events);
  AppendEvent("", "[DONE]", events);
  return events;
}

std::vector<std::string> CompletionWriter::OpenChoicesBefore(int index) {
  std::vector<std::string> chunks;
  while (chat() && std::ssize(streamed_) < index) {
    JsonWriter json = Begin();
    json.BeginObject().Field("index", static_cast<int>(streamed_.size()));
    WriteMessage({}, /*first=*/true, json);
    json.Field("logprobs", nullptr).Field("finish_reason", nullptr).EndObject();
    chunks.push_back(json.EndList().EndObject().Take());
    streamed_.push_back({.opened = true});
  }
  return chunks;
}

std::string CompletionWriter::Chunk(const v1::GenerateReply& reply) {
  if (reply.index() >= std::ssize(streamed_)) streamed_.resize(reply.index() + 1);
  Progress& progress = streamed_[reply.index()];
  const bool first = !progress.begun;
  JsonWriter json = Begin();
  WriteChoice(reply, progress, json);
  json.EndList();
  if (chat() && first) WritePromptDetails(reply, json);
  if (options_.usage_in_every_chunk) WriteUsage(reply.usage(), json);
  return json.EndObject().Take();
}

std::string CompletionWriter::UsageChunk(const v1::Usage& usage) const {
  JsonWriter json = Begin();
  WriteUsage(usage, json.EndList());
  return json.EndObject().Take();
}

JsonWriter CompletionWriter::Begin() const {
  const char* chat_object = options_.stream ? "chat.completion.chunk" : "chat.completion";
  JsonWriter json;
  json.BeginObject().Field("id", id_).Field("object", chat() ? chat_object : "text_completion");
  json.Field("created", created_).Field("model", model_name_).Key("choices").BeginList();
  return json;
}

void CompletionWriter::WriteChoice(const v1::GenerateReply& reply, Progress& progress,
                                   JsonWriter& json) const {
  const bool first = !std::exchange(progress.begun, true);
  json.BeginObject().Field("index", reply.index());
  if (chat()) {
    WriteMessage(reply, first && !progress.opened, json);
  } else {
    json.Field("text", reply.text());
  }
  LogprobWriter logprobs(json.Key("logprobs"), options_.tokens_as_ids);
  if (!options_.logprobs) {
    json.Value(nullptr);
  } else if (chat()) {
    logprobs.WriteForChat(reply);
  } else {
    logprobs.WriteForCompletion(reply, options_.echo, progress.text_offset);
  }
  WriteFinishReason(reply.finish_reason(), json.Key("finish_reason"));
  WriteStopReason(reply, json.Key("stop_reason"));
  if (options_.token_ids) json.Key("token_ids").List(reply.token_ids());
  if (!chat() && first) WritePromptDetails(reply, json);
  json.EndObject();
}

void CompletionWriter::WriteMessage(const v1::GenerateReply& reply, bool first,
                                    JsonWriter& json) const {
  json.Key(options_.stream ? "delta" : "message").BeginObject();
  if (first) json.Field("role", "assistant");
  if (!reply.text().empty() || (reply.reasoning().empty() && reply.tool_calls().empty())) {
    json.Field("content", reply.text());
  } else if (!options_.stream) {
    json.Field("content", nullptr);
  }
  if (!reply.reasoning().empty()) {
    json.Field("reasoning", reply.reasoning()).Field("reasoning_content", reply.reasoning());
  }
  if (!reply.tool_calls().empty()) {
    json.Key("tool_calls").BeginList();
    for (const v1::ToolCall& call : reply.tool_calls()) WriteCall(call, options_.stream, json);
    json.EndList();
  }
  json.EndObject();
}

void CompletionWriter::WritePromptDetails(const v1::GenerateReply& reply, JsonWriter& json) const {
  if (options_.token_ids) json.Key("prompt_token_ids").List(reply.prompt_token_ids());
  if (options_.prompt_logprobs) {
    LogprobWriter(json.Key("prompt_logprobs"), options_.tokens_as_ids).WriteForPrompt(reply);
  }
}

}  // namespace conclave::frontend
