#include "frontend/http/chat_fields.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "frontend/http/generation_fields.h"
#include "frontend/http/json_writer.h"
#include "frontend/http/unimplemented_fields.h"

namespace conclave::frontend {
namespace {

// The text is under the type's own name, or under "text". Mistral's API has further parts there.
void ReadReasoningPart(const JsonField& part, const std::string& type, v1::ChatMessage& out) {
  const JsonField text = part[part["text"].given() && !part[type].given() ? "text" : type];
  if (!text.is_list()) return AddReasoning(RequiredText(text), out);
  text.ForEachItem([&](const JsonField& inner) { AddReasoning(RequiredText(inner["text"]), out); });
}

void ReadContent(const JsonField& content, v1::ChatMessage& out) {
  if (content.is_list()) {
    content.ForEachItem([&](const JsonField& part) { ReadContentPart(part, out); });
  } else if (std::string text = content.As<std::string>().value_or(""); !text.empty()) {
    out.set_content(std::move(text));
  }
}

// The `function` of a tool, of a call to one, or of a choice of one.
JsonField FunctionOf(const JsonField& holder) {
  if (!holder["type"].IsAbsentOrAmong(R"(["function"])")) holder["type"].Mistyped("\"function\"");
  return holder["function"].Required();
}

void ReadCall(const JsonField& call, v1::ToolCall& out) {
  const JsonField function = FunctionOf(call);
  out.set_id(call["id"].As<std::string>().value_or(""));
  out.set_name(RequiredText(function["name"]));
  out.set_arguments(function["arguments"].AsJsonText().value_or(""));
}

// Gateways send the same reasoning under several of these names.
void ReadReasoning(const JsonField& message, v1::ChatMessage& out) {
  for (const char* name :
       {"reasoning", "reasoning_content", "thinking", "thinking_blocks", "reasoning_details"}) {
    const JsonField reasoning = message[name];
    if (!reasoning.given() || !out.reasoning().empty()) continue;
    if (!reasoning.is_list()) {
      out.set_reasoning(RequiredText(reasoning));
      continue;
    }
    reasoning.ForEachItem([&](const JsonField& block) {
      for (const char* member : {"thinking", "text"}) {
        if (const auto text = block[member].As<std::string>()) AddReasoning(*text, out);
      }
    });
  }
}

void ReadMessage(const JsonField& message, v1::ChatMessage& out) {
  out.set_role(RequiredText(message["role"]));
  const bool may_be_empty =
      out.role() == "assistant" || out.role() == "tool" || out.role() == "function";
  if (!may_be_empty) message["content"].Required();
  ReadContent(message["content"], out);
  if (const auto refusal = message["refusal"].As<std::string>(); refusal && !refusal->empty()) {
    if (!out.content().empty()) out.add_content_parts(std::exchange(*out.mutable_content(), {}));
    out.add_content_parts(*refusal);
  }
  if (const auto name = message["name"].As<std::string>()) out.set_name(*name);
  ReadReasoning(message, out);
  message["tool_calls"].ForEachItem(
      [&](const JsonField& call) { ReadCall(call, *out.add_tool_calls()); });
  if (const auto id = message["tool_call_id"].As<std::string>()) out.set_tool_call_id(*id);
  if (message["function_call"].given()) {
    message["function_call"].Refuse("is not supported: use tool_calls");
  }
  RefuseUnimplementedInMessage(message);
}

void ReadTool(const JsonField& tool, v1::Tool& out) {
  const JsonField function = FunctionOf(tool);
  out.set_name(RequiredText(function["name"]));
  if (const auto text = function["description"].As<std::string>()) out.set_description(*text);
  out.set_parameters_json(
      function.FirstGiven({"parameters", "input_schema"}).AsObjectText().value_or(""));
  if (const auto strict = function["strict"].As<bool>()) out.set_strict(*strict);
}

std::string NameOfFunction(const JsonField& holder) {
  return RequiredText(FunctionOf(holder)["name"]);
}

void ReadToolChoice(const JsonField& choice, v1::Chat& chat) {
  if (!choice.given()) return;
  if (choice.is_string()) return ReadToolMode(choice, *chat.mutable_tool_choice());
  if (choice["type"].As<std::string>() == "allowed_tools") {
    return ReadAllowedTools(choice["allowed_tools"].Required(), NameOfFunction, chat);
  }
  chat.mutable_tool_choice()->set_name(NameOfFunction(choice));
}

std::string ReadTemplateVariables(const JsonField& body, const Thinking& thinking) {
  const JsonField given = body["chat_template_kwargs"];
  JsonWriter variables;
  variables.BeginObject();
  // Templates know the switch by one of two names. Of two members with one name, the later counts.
  if (thinking.is_on) {
    variables.Field("enable_thinking", *thinking.is_on);
    if (!given["enable_thinking"].given()) variables.Field("thinking", *thinking.is_on);
  }
  if (thinking.clears_earlier) variables.Field("clear_thinking", *thinking.clears_earlier);
  if (body["documents"].given()) variables.Key("documents").Literal(body["documents"].Dump());
  // As in vLLM, null is absent.
  given.ForEachMember([&](std::string_view name, const JsonField& value) {
    if (value.given()) variables.Key(name).Literal(value.Dump());
  });
  if (thinking.effort) variables.Field("reasoning_effort", *thinking.effort);
  return variables.EndObject().Take();
}

}  // namespace

void ReadChat(const JsonField& body, v1::Chat& chat) {
  body["messages"].Required().ForEachItem(
      [&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  body["tools"].ForEachItem([&](const JsonField& tool) { ReadTool(tool, *chat.add_tools()); });
  ReadToolChoice(body["tool_choice"], chat);
  chat.set_parallel_tool_calls(body["parallel_tool_calls"].As<bool>().value_or(true));
  if (const auto add = body["add_generation_prompt"].As<bool>()) {
    chat.set_add_generation_prompt(*add);
  }
  chat.set_continue_final_message(body["continue_final_message"].As<bool>().value_or(false));
  SetThinking(body, ReadThinking(body), chat);
}

void AddReasoning(const std::string& text, v1::ChatMessage& out) {
  if (!out.reasoning().empty()) out.mutable_reasoning()->push_back('\n');
  out.mutable_reasoning()->append(text);
}

void ReadContentPart(const JsonField& part, v1::ChatMessage& out) {
  if (part.is_string()) return out.add_content_parts(RequiredText(part));
  const std::string type =
      part["type"].As<std::string>().value_or(part["text"].given() ? "text" : "");
  if (type == "thinking" || type == "reasoning" || type == "reasoning_text") {
    return ReadReasoningPart(part, type, out);
  }
  if (type == "redacted_thinking") return;  // which only its maker can read
  if (type == "refusal") return out.add_content_parts(RequiredText(part["refusal"]));
  if (type != "text" && type != "input_text" && type != "output_text") {
    part["type"].Refuse("must be \"text\": images, audio, files and the like are not supported");
  }
  out.add_content_parts(RequiredText(part["text"]));
}

void ReadToolMode(const JsonField& field, v1::ToolChoice& out) {
  const std::string mode = RequiredText(field);
  if (mode == "none") return out.set_mode(v1::ToolChoice::MODE_NONE);
  if (mode == "required") return out.set_mode(v1::ToolChoice::MODE_REQUIRED);
  if (mode != "auto") field.Mistyped(R"("none", "auto", "required" or a function)");
}

void ReadAllowedTools(const JsonField& allowed, std::string (*name_of)(const JsonField& tool),
                      v1::Chat& chat) {
  ReadToolMode(allowed["mode"], *chat.mutable_tool_choice());
  auto& tools = *chat.mutable_tools();
  std::set<std::string> offered;
  for (const v1::Tool& tool : tools) offered.insert(tool.name());
  std::set<std::string> names;
  allowed["tools"].Required().ForEachItem([&](const JsonField& tool) {
    if (offered.contains(*names.insert(name_of(tool)).first)) return;
    (tool["function"].given() ? tool["function"] : tool)["name"].Refuse("is not among the tools");
  });
  const auto is_barred = [&](const v1::Tool& tool) { return !names.contains(tool.name()); };
  tools.erase(std::remove_if(tools.begin(), tools.end(), is_barred), tools.end());
}

void SetThinking(const JsonField& body, const Thinking& thinking, v1::Chat& chat) {
  chat.set_include_reasoning(thinking.is_included);
  chat.set_template_variables_json(ReadTemplateVariables(body, thinking));
}

}  // namespace conclave::frontend
