#include "frontend/chat/stand_in.h"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "frontend/chat/arrangement.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

// A mark is these and its number. Digits pass every filter and escape unchanged.
constexpr std::string_view kMarkStart = "90817";
constexpr size_t kNumberDigits = 8;

}  // namespace

StandIn::StandIn(const v1::Chat& original) {
  chat_.set_adapt_roles(original.adapt_roles());
  chat_.set_continue_final_message(original.continue_final_message());
  for (const v1::ChatMessage& message : original.messages())
    AddMessage(message, chat_.messages_size());
  if (!OffersTools(original)) {
    *chat_.mutable_tools() = original.tools();
    return;
  }
  for (const v1::Tool& tool : original.tools()) AddTool(tool, chat_.tools_size());
}

std::optional<std::string> StandIn::FirstLost(std::string_view prompt) const {
  std::vector<bool> shown(origins_.size());
  for (size_t at = prompt.find(kMarkStart); at != std::string_view::npos;
       at = prompt.find(kMarkStart, at + 1)) {
    const std::string_view digits = prompt.substr(at + kMarkStart.size(), kNumberDigits);
    size_t number = shown.size();
    std::from_chars(digits.begin(), digits.end(), number);
    if (number < shown.size()) shown[number] = true;
  }
  const auto lost = std::find(shown.begin(), shown.end(), false);
  if (lost == shown.end()) return std::nullopt;
  const auto& [list, index, member] = origins_[lost - shown.begin()];
  return fmt::format("{}[{}].{}", list, index, member);
}

std::string StandIn::Mark(Origin origin) {
  origins_.push_back(origin);
  return fmt::format("{}{:0{}}", kMarkStart, origins_.size() - 1, kNumberDigits);
}

void StandIn::AddMessage(const v1::ChatMessage& original, int index) {
  v1::ChatMessage& message = *chat_.add_messages();
  message.set_role(original.role());
  if (original.has_name()) message.set_name(original.name());
  if (original.has_tool_call_id()) message.set_tool_call_id(original.tool_call_id());
  if (original.has_reasoning()) message.set_reasoning(original.reasoning().empty() ? "" : "Hm.");
  const auto mark = [&](const std::string& text) {
    return text::TrimSpaces(text).empty() ? text.substr(0, 1)
                                          : Mark({"messages", index, "content"});
  };
  message.set_content(mark(original.content()));
  for (const std::string& part : original.content_parts()) message.add_content_parts(mark(part));

  const Origin calls = {"messages", index, "tool_calls"};
  for (const v1::ToolCall& original_call : original.tool_calls()) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_id(original_call.id());
    call.set_name(Mark(calls));
    const Json arguments = ParseJson(ArgumentsOf(original_call)).value_or(Json());
    if (!arguments.is_object()) {
      call.set_arguments(Mark(calls));
    } else if (!arguments.empty()) {
      call.set_arguments(Json{{"key", Mark(calls)}}.dump());
    }
  }
}

void StandIn::AddTool(const v1::Tool& original, int index) {
  v1::Tool& tool = *chat_.add_tools();
  tool.set_name(Mark({"tools", index, "name"}));
  if (original.has_description()) {
    tool.set_description(original.description().empty() ? ""
                                                        : Mark({"tools", index, "description"}));
  }
  if (original.parameters_json().empty()) return;
  Json schema = {{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
  const Json given = ParseJson(original.parameters_json()).value_or(Json());
  const auto has = [&](const char* key) { return given.contains(key) && !given[key].empty(); };
  const auto property = [&] {
    return Json{
        {Mark({"tools", index, "parameters"}), {{"type", "string"}, {"description", "Text"}}}};
  };
  if (has("properties")) {
    schema["properties"] = property();
  } else if (has("$ref") || has("anyOf") || has("oneOf") || has("allOf")) {
    schema["anyOf"].push_back({{"properties", property()}});
  }
  tool.set_parameters_json(schema.dump());
}

}  // namespace conclave::frontend
