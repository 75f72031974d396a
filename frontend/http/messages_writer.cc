#include "frontend/http/messages_writer.h"

#include <algorithm>

#include <fmt/core.h>

#include "base/json_text.h"
#include "frontend/api/field_error.h"

namespace conclave::frontend {
namespace {

std::string_view MessagesErrorType(int http_status) {
  switch (http_status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return http_status < 500 ? "invalid_request_error" : "api_error";
  }
}

// Claude Code compacts its conversation, or asks for fewer tokens, only on reading these words.
std::string InAnthropicsWords(const Overflow& overflow) {
  if (overflow.max_tokens > 0) {
    return fmt::format("input length and `max_tokens` exceed context limit: {} + {} > {}",
                       overflow.prompt_tokens, overflow.max_tokens, overflow.max_model_len);
  }
  if (overflow.prompt_tokens == 0) return "prompt is too long";
  return fmt::format("prompt is too long: {} tokens > {} maximum", overflow.prompt_tokens,
                     overflow.max_model_len - 1);
}

// Here `input_tokens` leaves out those that were cached.
void WriteMessageUsage(const v1::Usage& usage, JsonWriter& json) {
  json.Key("usage").BeginObject();
  json.Field("input_tokens", usage.prompt_tokens() - usage.cached_tokens());
  json.Field("cache_read_input_tokens", usage.cached_tokens());
  json.Field("cache_creation_input_tokens", 0);
  json.Field("output_tokens", usage.completion_tokens()).EndObject();
}

bool IsBrokenCall(const ReplyItem& item) {
  return item.kind == ReplyItem::Kind::kCall && !item.is_whole;
}

}  // namespace

std::string MessagesErrorBody(int http_status, std::string_view message) {
  JsonWriter json;
  json.BeginObject().Field("type", "error").Key("error").BeginObject();
  json.Field("type", MessagesErrorType(http_status)).Field("message", message);
  return json.EndObject().EndObject().Take();
}

std::string MessagesErrorBody(const absl::Status& error) {
  const std::optional<Overflow> overflow = OverflowIn(error);
  if (!overflow) return MessagesErrorBody(HttpStatusOf(error), Message(error));
  return MessagesErrorBody(HttpStatusOf(error),
                           fmt::format("{}. {}", InAnthropicsWords(*overflow), Message(error)));
}

std::string MessagesWriter::Describe(const v1::GenerateReply& last) {
  JsonWriter json;
  WriteMessage(last, /*has_ended=*/true, json);
  return json.Take();
}

void MessagesWriter::WriteMessage(const v1::GenerateReply& reply, bool has_ended,
                                  JsonWriter& json) const {
  json.BeginObject().Field("id", id_).Field("type", "message").Field("role", "assistant");
  json.Field("model", model_name_).Key("content").BeginList();
  for (const ReplyItem& item : items()) WriteBlock(item, has_ended, json);
  json.EndList();
  if (has_ended) {
    WriteStop(reply, json);
  } else {
    json.Field("stop_reason", nullptr).Field("stop_sequence", nullptr);
  }
  WriteMessageUsage(reply.usage(), json);
  json.EndObject();
}

void MessagesWriter::WriteBlock(const ReplyItem& item, bool has_ended, JsonWriter& json) const {
  json.BeginObject();
  if (item.kind == ReplyItem::Kind::kReasoning) {
    json.Field("type", "thinking").Field("thinking", omits_thinking_ ? "" : item.text);
    json.Field("signature", has_ended ? SignatureOf(item) : "");
  } else if (item.kind == ReplyItem::Kind::kText) {
    json.Field("type", "text").Field("text", item.text);
  } else if (has_ended && !item.is_whole) {
    // An input must be an object, and a client would run whichever it were given.
    json.Field("type", "text").Field("text", fmt::format("{}({}", item.name, item.text));
  } else {
    json.Field("type", "tool_use").Field("id", item.call_id).Field("name", item.name);
    json.Key("input").Literal(has_ended ? JsonText::Check(item.text)->Compact() : "{}");
  }
  json.EndObject();
}

void MessagesWriter::WriteStop(const v1::GenerateReply& last, JsonWriter& json) const {
  const bool calls = std::ranges::count(items(), ReplyItem::Kind::kCall, &ReplyItem::kind) >
                     std::ranges::count_if(items(), IsBrokenCall);
  const bool ends_at_string = last.has_stop_string() && !calls;
  json.Key("stop_reason");
  if (last.finish_reason() == v1::FINISH_REASON_LENGTH) {
    json.Value("max_tokens");
  } else {
    json.Value(calls ? "tool_use" : ends_at_string ? "stop_sequence" : "end_turn");
  }
  ends_at_string ? json.Field("stop_sequence", last.stop_string())
                 : json.Field("stop_sequence", nullptr);
}

std::string MessagesWriter::SignatureOf(const ReplyItem& reasoning) const {
  return PackReasoning(omits_thinking_ ? reasoning.text : "");
}

std::string MessagesWriter::KeepAlive() {
  if (!streams()) return ReplyWriter::KeepAlive();
  JsonWriter event = BeginEvent("ping");
  Emit(event);
  return TakeEvents();
}

std::string MessagesWriter::ErrorEvents(const absl::Status& error) {
  std::string events;
  AppendEvent("error", MessagesErrorBody(error), events);
  return events;
}

void MessagesWriter::OnFirstReply(const v1::GenerateReply& reply) {
  JsonWriter event = BeginEvent("message_start");
  WriteMessage(reply, /*has_ended=*/false, event.Key("message"));
  Emit(event);
}

void MessagesWriter::OnBegin(const ReplyItem& item) {
  JsonWriter event = BeginEvent("content_block_start");
  WriteBlock(item, /*has_ended=*/false, event.Field("index", item.index).Key("content_block"));
  Emit(event);
}

void MessagesWriter::EmitDelta(const ReplyItem& item, std::string_view type,
                               std::string_view member, std::string_view text) {
  JsonWriter event = BeginEvent("content_block_delta");
  event.Field("index", item.index).Key("delta").BeginObject();
  Emit(event.Field("type", type).Field(member, text).EndObject());
}

void MessagesWriter::OnMore(const ReplyItem& item, std::string_view piece) {
  if (item.kind == ReplyItem::Kind::kText) {
    EmitDelta(item, "text_delta", "text", piece);
  } else if (item.kind == ReplyItem::Kind::kCall) {
    EmitDelta(item, "input_json_delta", "partial_json", piece);
  } else if (!omits_thinking_) {
    EmitDelta(item, "thinking_delta", "thinking", piece);
  }
}

void MessagesWriter::OnEnd(const ReplyItem& item) {
  if (item.kind == ReplyItem::Kind::kReasoning) {
    EmitDelta(item, "signature_delta", "signature", SignatureOf(item));
  }
  Emit(BeginEvent("content_block_stop").Field("index", item.index));
}

void MessagesWriter::OnLastReply(const v1::GenerateReply& reply) {
  JsonWriter delta = BeginEvent("message_delta");
  WriteStop(reply, delta.Key("delta").BeginObject());
  WriteMessageUsage(reply.usage(), delta.EndObject());
  Emit(delta);
  JsonWriter stop = BeginEvent("message_stop");
  Emit(stop);
}

}  // namespace conclave::frontend
