#include "coordinator/http/chat_fields.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "coordinator/http/json_writer.h"
#include "coordinator/http/unimplemented_fields.h"

namespace conclave {
namespace {

std::string RequiredText(const JsonField& field) {
  return field.Required().As<std::string>().value_or("");
}

void AddReasoning(const std::string& text, v1::ChatMessage& out) {
  if (!out.reasoning().empty()) out.mutable_reasoning()->push_back('\n');
  out.mutable_reasoning()->append(text);
}

// The text is under the type's own name, or under "text". Mistral's API has further parts there.
void ReadReasoningPart(const JsonField& part, const std::string& type, v1::ChatMessage& out) {
  const JsonField text = part[part["text"].given() && !part[type].given() ? "text" : type];
  if (!text.is_list()) return AddReasoning(RequiredText(text), out);
  text.ForEachItem([&](const JsonField& inner) { AddReasoning(RequiredText(inner["text"]), out); });
}

void ReadPart(const JsonField& part, v1::ChatMessage& out) {
  if (part.is_string()) return out.add_content_parts(RequiredText(part));
  const std::string type =
      part["type"].As<std::string>().value_or(part["text"].given() ? "text" : "");
  if (type == "thinking" || type == "reasoning" || type == "reasoning_text") {
    return ReadReasoningPart(part, type, out);
  }
  if (type == "refusal") return out.add_content_parts(RequiredText(part["refusal"]));
  if (type != "text" && type != "input_text" && type != "output_text") {
    part["type"].Refuse("must be \"text\": images, audio and files are not supported");
  }
  out.add_content_parts(RequiredText(part["text"]));
}

void ReadContent(const JsonField& content, v1::ChatMessage& out) {
  if (!content.is_list()) return out.set_content(content.As<std::string>().value_or(""));
  content.ForEachItem([&](const JsonField& part) { ReadPart(part, out); });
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

void ReadMessage(const JsonField& message, v1::ChatMessage& out) {
  out.set_role(RequiredText(message["role"]));
  const bool may_be_empty =
      out.role() == "assistant" || out.role() == "tool" || out.role() == "function";
  if (!may_be_empty) message["content"].Required();
  ReadContent(message[message["content"].given() ? "content" : "refusal"], out);
  if (const auto name = message["name"].As<std::string>()) out.set_name(*name);
  for (const char* spelling : {"reasoning_content", "reasoning"}) {
    const auto reasoning = message[spelling].As<std::string>();
    if (reasoning && (!reasoning->empty() || !out.has_reasoning())) out.set_reasoning(*reasoning);
  }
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
  out.set_parameters_json(function["parameters"].AsObjectText().value_or(""));
  if (const auto strict = function["strict"].As<bool>()) out.set_strict(*strict);
}

void ReadMode(const JsonField& field, v1::ToolChoice& out) {
  const std::string mode = RequiredText(field);
  if (mode == "none") return out.set_mode(v1::ToolChoice::MODE_NONE);
  if (mode == "required") return out.set_mode(v1::ToolChoice::MODE_REQUIRED);
  if (mode != "auto") field.Mistyped(R"("none", "auto", "required" or a function)");
}

// The model is offered only the allowed tools.
void ReadAllowedTools(const JsonField& allowed, v1::Chat& chat) {
  ReadMode(allowed["mode"], *chat.mutable_tool_choice());
  auto& tools = *chat.mutable_tools();
  std::set<std::string> offered;
  for (const v1::Tool& tool : tools) offered.insert(tool.name());
  std::set<std::string> names;
  allowed["tools"].Required().ForEachItem([&](const JsonField& tool) {
    const JsonField name = FunctionOf(tool)["name"];
    if (!offered.contains(*names.insert(RequiredText(name)).first))
      name.Refuse("is not among the tools");
  });
  const auto is_barred = [&](const v1::Tool& tool) { return !names.contains(tool.name()); };
  tools.erase(std::remove_if(tools.begin(), tools.end(), is_barred), tools.end());
}

void ReadToolChoice(const JsonField& choice, v1::Chat& chat) {
  if (!choice.given()) return;
  if (choice.is_string()) return ReadMode(choice, *chat.mutable_tool_choice());
  if (choice["type"].As<std::string>() == "allowed_tools") {
    return ReadAllowedTools(choice["allowed_tools"].Required(), chat);
  }
  chat.mutable_tool_choice()->set_name(RequiredText(FunctionOf(choice)["name"]));
}

void RefuseOtherMembers(const JsonField& object, std::initializer_list<std::string_view> known) {
  object.ForEachMember([&](std::string_view name, const JsonField& member) {
    if (std::ranges::count(known, name) == 0 && member.given()) member.Refuse("is not supported");
  });
}

// By DeepSeek's and GLM's switch, by Qwen's, by OpenRouter's, or else by the effort.
std::optional<bool> ReadThinking(const JsonField& body, const std::optional<std::string>& effort) {
  if (const JsonField thinking = body["thinking"]; thinking.given()) {
    const std::string type = RequiredText(thinking["type"]);
    if (type != "enabled" && type != "disabled") {
      thinking["type"].Mistyped(R"("enabled" or "disabled")");
    }
    RefuseOtherMembers(thinking, {"type"});
    return type == "enabled";
  }
  for (const JsonField& enabled : {body["enable_thinking"], body["reasoning"]["enabled"]}) {
    if (enabled.given()) return enabled.As<bool>();
  }
  return effort ? std::optional(*effort != "none") : std::nullopt;
}

std::string ReadTemplateVariables(const JsonField& body) {
  const JsonField given = body["chat_template_kwargs"];
  RefuseOtherMembers(body["reasoning"], {"effort", "enabled", "exclude"});
  auto effort = body["reasoning_effort"].As<std::string>();
  if (!effort) effort = body["reasoning"]["effort"].As<std::string>();
  const std::optional<bool> thinks = ReadThinking(body, effort);
  JsonWriter variables;
  variables.BeginObject();
  // Templates know the switch by one of two names.
  if (thinks && !given["thinking"].given() && !given["enable_thinking"].given()) {
    variables.Field("thinking", *thinks).Field("enable_thinking", *thinks);
  }
  if (body["documents"].given()) variables.Key("documents").Literal(body["documents"].Dump());
  // Of two members with one name, the later counts. As in vLLM, null is absent.
  given.ForEachMember([&](std::string_view name, const JsonField& value) {
    if (value.given()) variables.Key(name).Literal(value.Dump());
  });
  if (effort) variables.Field("reasoning_effort", *effort);
  return variables.EndObject().Take();
}

}  // namespace

void ReadChat(const JsonField& body, v1::Chat& chat) {
  body["messages"].Required().ForEachItem(
      [&](const JsonField& message) { ReadMessage(message, *chat.add_messages()); });
  body["tools"].ForEachItem([&](const JsonField& tool) { ReadTool(tool, *chat.add_tools()); });
  ReadToolChoice(body["tool_choice"], chat);
  chat.set_parallel_tool_calls(body["parallel_tool_calls"].As<bool>().value_or(true));
  chat.set_include_reasoning(body["include_reasoning"].As<bool>().value_or(
      !body["reasoning"]["exclude"].As<bool>().value_or(false)));
  if (const auto add = body["add_generation_prompt"].As<bool>()) {
    chat.set_add_generation_prompt(*add);
  }
  chat.set_continue_final_message(body["continue_final_message"].As<bool>().value_or(false));
  chat.set_template_variables_json(ReadTemplateVariables(body));
}

}  // namespace conclave
