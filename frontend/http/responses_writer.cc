#include "frontend/http/responses_writer.h"

#include <ctime>
#include <utility>

#include <fmt/core.h>

#include "base/json_text.h"
#include "frontend/api/field_error.h"
#include "frontend/api/random.h"

namespace conclave::frontend {
namespace {

using ItemKind = ReplyItem::Kind;

bool IsIncomplete(const v1::GenerateReply& last) {
  return last.finish_reason() == v1::FINISH_REASON_LENGTH;
}

void WritePart(ItemKind kind, std::string_view text, JsonWriter& json) {
  json.BeginObject().Field("type", kind == ItemKind::kText ? "output_text" : "reasoning_text");
  json.Field("text", text);
  if (kind == ItemKind::kText) json.Key("annotations").Literal("[]").Key("logprobs").Literal("[]");
  json.EndObject();
}

void WriteResponseUsage(const v1::Usage& usage, JsonWriter& json) {
  json.BeginObject().Field("input_tokens", usage.prompt_tokens());
  json.Key("input_tokens_details").BeginObject().Field("cached_tokens", usage.cached_tokens());
  json.Field("cache_write_tokens", 0).EndObject();
  json.Field("output_tokens", usage.completion_tokens()).Key("output_tokens_details").BeginObject();
  json.Field("reasoning_tokens", usage.reasoning_tokens()).EndObject();
  json.Field("total_tokens", int64_t{usage.prompt_tokens()} + usage.completion_tokens())
      .EndObject();
}

const char* CodeOf(const absl::Status& error) {
  if (IsContextOverflow(error)) return "context_length_exceeded";
  const int status = HttpStatusOf(error);
  return status == 429 ? "rate_limit_exceeded" : status < 500 ? "invalid_prompt" : "server_error";
}

}  // namespace

// The text starts at the third quote. OutputParser never ends a piece inside an escape.
std::string ResponsesWriter::InputText::Advance(std::string_view arguments) {
  constexpr int kQuotesInText = 3;
  std::string spelt = "\"";
  for (; read_ < arguments.size(); ++read_) {
    if (arguments[read_] == '"') {
      ++quotes_;
      continue;
    }
    const size_t bytes = arguments[read_] == '\\' ? 2 : 1;
    if (quotes_ == kQuotesInText) spelt += arguments.substr(read_, bytes);
    read_ += bytes - 1;
  }
  const absl::StatusOr<JsonText> text = JsonText::Check(spelt += '"');
  return text.ok() ? text->String() : "";
}

ResponsesWriter::ResponsesWriter(Options options)
    : options_(std::move(options)), created_(std::time(nullptr)), item_id_(RandomId("")) {}

std::string ResponsesWriter::Refusal(const absl::Status& error) const {
  const std::string field = BlamedField(error);
  const char* own_name = field.starts_with("messages") ? "input"
                         : field == "max_tokens"       ? "max_output_tokens"
                         : field == "response_format"  ? "text.format"
                                                       : nullptr;
  return ErrorBody(error, own_name != nullptr ? own_name : field);
}

std::string ResponsesWriter::Describe(const v1::GenerateReply& last) {
  JsonWriter json;
  WriteResponse(&last, {}, json);
  return json.Take();
}

void ResponsesWriter::WriteResponse(const v1::GenerateReply* last, const absl::Status& error,
                                    JsonWriter& json) const {
  const bool is_incomplete = last != nullptr && IsIncomplete(*last);
  json.BeginObject().Field("id", options_.id).Field("object", "response");
  json.Field("created_at", created_).Field("model", options_.model_name).Key("status");
  if (last != nullptr) {
    json.Value(is_incomplete ? "incomplete" : "completed");
  } else {
    json.Value(error.ok() ? "in_progress" : "failed");
  }
  json.Key("incomplete_details")
      .Literal(is_incomplete ? R"({"reason":"max_output_tokens"})" : "null");
  json.Key("error");
  error.ok() ? json.Value(nullptr)
             : json.BeginObject()
                   .Field("code", CodeOf(error))
                   .Field("message", Message(error))
                   .EndObject();
  json.Key("output").BeginList();
  for (const ReplyItem& item : items()) {
    if (last != nullptr && !IsWithheld(item)) WriteItem(item, /*has_ended=*/true, json);
  }
  json.EndList().Key("usage");
  if (last != nullptr) {
    WriteResponseUsage(last->total_usage(), json);
  } else {
    json.Value(nullptr);
  }
  json.Literal(options_.echo).EndObject();
}

void ResponsesWriter::WriteItem(const ReplyItem& item, bool has_ended, JsonWriter& json) const {
  json.BeginObject().Field("id", IdOfItem(item));
  json.Field("status", !has_ended ? "in_progress" : item.is_whole ? "completed" : "incomplete");
  if (item.kind == ItemKind::kCall) {
    WriteCall(item, has_ended, json);
  } else {
    if (item.kind == ItemKind::kText) {
      json.Field("type", "message").Field("role", "assistant");
    } else {
      json.Field("type", "reasoning").Key("summary").Literal("[]");
      if (options_.packs_reasoning && has_ended)
        json.Field("encrypted_content", PackReasoning(item.text));
    }
    json.Key("content").BeginList();
    if (has_ended) WritePart(item.kind, item.text, json);
    json.EndList();
  }
  json.EndObject();
}

void ResponsesWriter::WriteCall(const ReplyItem& item, bool has_ended, JsonWriter& json) const {
  const ClientTool tool = ToolOf(item);
  json.Field("call_id", item.call_id);
  if (tool.kind == ClientTool::Kind::kSearch) {
    json.Field("type", "tool_search_call").Field("execution", "client");
    json.Key("arguments").Literal(has_ended ? JsonText::Check(item.text)->Compact() : "{}");
    return;
  }
  json.Field("name", tool.name);
  if (!tool.name_space.empty()) json.Field("namespace", tool.name_space);
  if (tool.kind == ClientTool::Kind::kCustom) {
    json.Field("type", "custom_tool_call").Field("input", InputText().Advance(item.text));
  } else {
    json.Field("type", "function_call").Field("arguments", item.text);
  }
}

bool ResponsesWriter::IsWithheld(const ReplyItem& item) const {
  if (item.kind != ItemKind::kCall) return false;
  const ClientTool::Kind kind = ToolOf(item).kind;
  if (!item.is_whole) return kind != ClientTool::Kind::kFunction;
  if (kind != ClientTool::Kind::kCustom) return false;
  // A text that spells the dialect's own tags is read as several parameters, so `input` is a part.
  InputText input;
  input.Advance(item.text);
  return input.has_more_members();
}

ClientTool ResponsesWriter::ToolOf(const ReplyItem& call) const {
  const auto found = options_.tools.find(call.name);
  return found != options_.tools.end() ? found->second : ClientTool{.name = call.name};
}

std::string ResponsesWriter::IdOfItem(const ReplyItem& item) const {
  const char* prefix = item.kind == ItemKind::kReasoning ? "rs" : "msg";
  if (item.kind == ItemKind::kCall) {
    prefix = ToolOf(item).kind == ClientTool::Kind::kCustom ? "ctc" : "fc";
  }
  return fmt::format("{}_{}{:02x}", prefix, item_id_, item.index);
}

std::string_view ResponsesWriter::ContentEventOf(const ReplyItem& item) const {
  if (item.kind == ItemKind::kText) return "response.output_text";
  if (item.kind == ItemKind::kReasoning) return "response.reasoning_text";
  const ClientTool::Kind kind = ToolOf(item).kind;
  if (kind == ClientTool::Kind::kFunction) return "response.function_call_arguments";
  return kind == ClientTool::Kind::kCustom ? "response.custom_tool_call_input" : "";
}

JsonWriter ResponsesWriter::Event(std::string_view type) {
  JsonWriter event = BeginEvent(type);
  event.Field("sequence_number", sequence_number_++);
  return event;
}

JsonWriter ResponsesWriter::EventInItem(std::string_view type, const ReplyItem& item) {
  JsonWriter event = Event(type);
  event.Field("item_id", IdOfItem(item)).Field("output_index", item.index);
  if (item.kind != ItemKind::kCall) event.Field("content_index", 0);
  if (type.starts_with("response.output_text")) event.Key("logprobs").Literal("[]");
  return event;
}

void ResponsesWriter::EmitResponse(std::string_view type, const v1::GenerateReply* last,
                                   const absl::Status& error) {
  JsonWriter event = Event(type);
  WriteResponse(last, error, event.Key("response"));
  Emit(event);
}

void ResponsesWriter::EmitItem(const ReplyItem& item, bool has_ended) {
  JsonWriter event = Event(has_ended ? "response.output_item.done" : "response.output_item.added");
  WriteItem(item, has_ended, event.Field("output_index", item.index).Key("item"));
  Emit(event);
}

void ResponsesWriter::EmitPart(const ReplyItem& item, bool has_ended) {
  if (item.kind == ItemKind::kCall) return;
  JsonWriter event =
      EventInItem(has_ended ? "response.content_part.done" : "response.content_part.added", item);
  WritePart(item.kind, item.text, event.Key("part"));
  Emit(event);
}

bool ResponsesWriter::Open() {
  if (sequence_number_ > 0) return false;
  EmitResponse("response.created");
  EmitResponse("response.in_progress");
  return true;
}

std::string ResponsesWriter::KeepAlive() {
  if (!Open()) EmitResponse("response.in_progress");
  return TakeEvents();
}

std::string ResponsesWriter::ErrorEvents(const absl::Status& error) {
  Open();
  EmitResponse("response.failed", nullptr, error);
  return TakeEvents();
}

void ResponsesWriter::OnFirstReply(const v1::GenerateReply& /*reply*/) { Open(); }

void ResponsesWriter::OnBegin(const ReplyItem& item) {
  input_ = {};
  EmitItem(item, /*has_ended=*/false);
  EmitPart(item, /*has_ended=*/false);
}

void ResponsesWriter::OnMore(const ReplyItem& item, std::string_view piece) {
  const std::string_view type = ContentEventOf(item);
  const std::string delta =
      type.ends_with("input") ? input_.Advance(item.text) : std::string(piece);
  if (type.empty() || delta.empty()) return;
  Emit(EventInItem(fmt::format("{}.delta", type), item).Field("delta", delta));
}

void ResponsesWriter::OnEnd(const ReplyItem& item) {
  if (IsWithheld(item)) return;
  if (const std::string_view type = ContentEventOf(item); !type.empty()) {
    JsonWriter event = EventInItem(fmt::format("{}.done", type), item);
    if (item.kind != ItemKind::kCall) {
      event.Field("text", item.text);
    } else if (type.ends_with("input")) {
      event.Field("input", InputText().Advance(item.text));
    } else {
      event.Field("name", ToolOf(item).name).Field("arguments", item.text);
    }
    Emit(event);
  }
  EmitPart(item, /*has_ended=*/true);
  EmitItem(item, /*has_ended=*/true);
}

void ResponsesWriter::OnLastReply(const v1::GenerateReply& reply) {
  EmitResponse(IsIncomplete(reply) ? "response.incomplete" : "response.completed", &reply);
}

}  // namespace conclave::frontend
