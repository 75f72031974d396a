#include "frontend/http/messages_request.h"

#include <optional>
#include <string>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "frontend/http/chat_fields.h"
#include "frontend/http/constraint_fields.h"
#include "frontend/http/generation_fields.h"
#include "frontend/http/messages_writer.h"
#include "frontend/http/unimplemented_fields.h"

namespace conclave::frontend {
namespace {

// Claude Code starts its system prompt with this line, whose value changes with each request.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

void RefuseBlock(const JsonField& block, std::string_view type) {
  block["type"].Refuse(
      fmt::format("is \"{}\": images, files and the results of server tools are not supported",
                  Printable(type, 40)));
}

// For the blocks that a user's message and a tool's result may have. Each of these is text.
void ReadTextBlock(const JsonField& block, v1::ChatMessage& out) {
  const std::string type = RequiredText(block["type"]);
  if (type == "text") return out.add_content_parts(RequiredText(block["text"]));
  if (type == "tool_reference") return out.add_content_parts(RequiredText(block["tool_name"]));
  const JsonField source = block["source"];
  const bool is_plain = type == "document" && source["type"].As<std::string>() == "text";
  if (out.role() == "tool" && !is_plain && (type == "image" || type == "document")) {
    return out.add_content_parts(kUnreadableResult);
  }
  if (!is_plain && type != "search_result") return RefuseBlock(block, type);
  for (const char* name : {"title", is_plain ? "context" : "source"}) {
    if (std::optional<std::string> text = block[name].As<std::string>()) {
      out.add_content_parts(*std::move(text));
    }
  }
  if (is_plain) return out.add_content_parts(RequiredText(source["data"]));
  block["content"].ForEachItem(
      [&](const JsonField& part) { out.add_content_parts(RequiredText(part["text"])); });
}

void ReadTextBlocks(const JsonField& content, v1::ChatMessage& out) {
  if (content.is_string()) return out.add_content_parts(RequiredText(content));
  content.ForEachItem([&](const JsonField& block) { ReadTextBlock(block, out); });
}

// To this API, messages in a row with one role are one turn.
v1::ChatMessage& TurnOf(const std::string& role, v1::Chat& chat) {
  if (chat.messages().empty() || chat.messages().rbegin()->role() != role) {
    chat.add_messages()->set_role(role);
  }
  return *chat.mutable_messages()->rbegin();
}

void ReadSystem(const JsonField& content, v1::Chat& chat) {
  v1::ChatMessage given;
  ReadTextBlocks(content, given);
  for (std::string& text : *given.mutable_content_parts()) {
    if (text.starts_with(kBillingHeader))
      text.erase(0, text.find_first_not_of("\r\n", text.find('\n')));
    if (!text.empty()) TurnOf("system", chat).add_content_parts(std::move(text));
  }
}

void ReadToolResult(const JsonField& block, v1::Chat& chat) {
  v1::ChatMessage& result = *chat.add_messages();
  result.set_role("tool");
  result.set_tool_call_id(RequiredText(block["tool_use_id"]));
  // No chat template has a place for the flag.
  if (block["is_error"].As<bool>() == true) result.add_content_parts("The call failed.");
  ReadTextBlocks(block["content"], result);
}

void ReadAssistantBlock(const JsonField& block, v1::ChatMessage& out) {
  const std::string type = RequiredText(block["type"]);
  if (type == "text") {
    if (std::string text = RequiredText(block["text"]); !text.empty()) {
      out.add_content_parts(std::move(text));
    }
  } else if (type == "thinking") {
    std::string text = RequiredText(block["thinking"]);
    if (text.empty()) {
      text = UnpackReasoning(block["signature"].As<std::string>().value_or("")).value_or("");
    }
    if (!text.empty()) AddReasoning(text, out);
  } else if (type == "tool_use") {
    v1::ToolCall& call = *out.add_tool_calls();
    call.set_id(RequiredText(block["id"]));
    call.set_name(RequiredText(block["name"]));
    call.set_arguments(block["input"].AsObjectText().value_or(""));
  } else if (type != "redacted_thinking") {  // which only its maker can read
    RefuseBlock(block, type);
  }
}

// Claude Code adds these in the middle of a tool loop, which a turn of the user's would end.
bool IsReminderAfterResult(const JsonField& block, const v1::Chat& chat) {
  return !chat.messages().empty() && chat.messages().rbegin()->role() == "tool" &&
         block["text"].As<std::string>().value_or("").starts_with("<system-reminder>");
}

void ReadTurn(const JsonField& message, v1::Chat& chat) {
  const std::string role = RequiredText(message["role"]);
  const JsonField content = message["content"].Required();
  if (role == "system") return ReadSystem(content, chat);
  if (role != "user" && role != "assistant") {
    return message["role"].Mistyped(R"("user", "assistant" or "system")");
  }
  if (content.is_string()) return TurnOf(role, chat).add_content_parts(RequiredText(content));
  if (content.CountItems() == 0) TurnOf(role, chat);
  content.ForEachItem([&](const JsonField& block) {
    if (role == "assistant") return ReadAssistantBlock(block, TurnOf(role, chat));
    if (block["type"].As<std::string>() == "tool_result") return ReadToolResult(block, chat);
    ReadTextBlock(block, IsReminderAfterResult(block, chat) ? *chat.mutable_messages()->rbegin()
                                                            : TurnOf(role, chat));
  });
}

// One that is to be loaded later is offered from the start, which keeps the prefix the same.
void ReadMessagesTool(const JsonField& tool, v1::Tool& out) {
  if (!tool["type"].IsAbsentOrAmong(R"(["custom"])")) {
    tool["type"].Refuse("names one of Anthropic's own tools. Give a tool with an input_schema");
  }
  out.set_name(RequiredText(tool["name"]));
  if (const auto text = tool["description"].As<std::string>()) out.set_description(*text);
  if (const JsonField examples = tool["input_examples"]; examples.CountItems() > 0) {
    out.mutable_description()->append("\n\nExamples of its input: ").append(examples.Dump());
  }
  out.set_parameters_json(tool["input_schema"].Required().AsObjectText().value_or(""));
  if (const auto strict = tool["strict"].As<bool>()) out.set_strict(*strict);
}

void ReadMessagesToolChoice(const JsonField& choice, v1::Chat& chat) {
  if (!choice.given()) return;
  chat.set_parallel_tool_calls(choice["disable_parallel_tool_use"].As<bool>() != true);
  v1::ToolChoice& out = *chat.mutable_tool_choice();
  const std::string type = RequiredText(choice["type"]);
  if (type == "tool") return out.set_name(RequiredText(choice["name"]));
  if (type == "any") return out.set_mode(v1::ToolChoice::MODE_REQUIRED);
  if (type == "none") return out.set_mode(v1::ToolChoice::MODE_NONE);
  if (type != "auto") choice["type"].Mistyped(R"("auto", "any", "tool" or "none")");
}

// Without `thinking` the template decides, as in chat.
Thinking ReadMessagesThinking(const JsonField& body) {
  Thinking thinking;
  if (const JsonField given = body["thinking"]; given.given()) {
    thinking.is_on = IsThinkingOn(given);
  }
  if (thinking.is_on != false) thinking.effort = body["output_config"]["effort"].As<std::string>();
  return thinking;
}

void ReadConversation(const JsonField& body, v1::Chat& chat) {
  RefuseUnimplemented(body, /*except=*/"system");
  for (const char* name : {"container", "mcp_servers"}) {
    if (!body[name].IsAbsentOrAmong("[[]]")) body[name].Refuse("is not supported");
  }
  chat.set_adapt_roles(true);
  ReadSystem(body["system"], chat);
  const JsonField messages = body["messages"].Required();
  messages.ForEachItem([&](const JsonField& message) { ReadTurn(message, chat); });
  if (messages.CountItems() == 0) messages.Refuse("is empty");
  // A last message of the assistant's is the start of the reply.
  if (!chat.messages().empty()) {
    const v1::ChatMessage& last = *chat.messages().rbegin();
    chat.set_continue_final_message(last.role() == "assistant" && last.tool_calls().empty());
  }
  body["tools"].ForEachItem(
      [&](const JsonField& tool) { ReadMessagesTool(tool, *chat.add_tools()); });
  ReadMessagesToolChoice(body["tool_choice"], chat);
  SetThinking(body, ReadMessagesThinking(body), chat);
}

}  // namespace

absl::StatusOr<HttpGeneration> ParseMessagesRequest(std::string_view body,
                                                    const CallContext& context) {
  HttpGeneration parsed;
  v1::GenerateRequest& request = parsed.request;
  bool omits_thinking = false;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    ReadConversation(fields, *request.mutable_chat());
    fields["max_tokens"].Required();
    RefuseChoicesAndScores(fields);
    ReadGenerationFields(fields, "msg_", context.request_id, request);
    const JsonField format = fields["output_config"]["format"];
    *request.mutable_constraint() = ReadConstraint(
        fields, format.given() ? format : fields.FirstGiven({"output_format", "response_format"}));
    parsed.stream = fields["stream"].As<bool>().value_or(false);
    omits_thinking = fields["thinking"]["display"].As<std::string>() == "omitted";
  }));
  parsed.writer =
      std::make_unique<MessagesWriter>(request.request_id(), context.model_name, omits_thinking);
  return parsed;
}

absl::StatusOr<v1::TokenizeRequest> ParseCountTokensRequest(std::string_view body) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    request.set_model(fields["model"].As<std::string>().value_or(""));
    ReadConversation(fields, *request.mutable_chat());
  }));
  return request;
}

}  // namespace conclave::frontend
