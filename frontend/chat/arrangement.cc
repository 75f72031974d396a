#include "frontend/chat/arrangement.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/status.h"
#include "frontend/api/json_field.h"
#include "frontend/chat/call_history.h"
#include "text/chat/typescript_tools.h"
#include "text/parsers/call_writer.h"

namespace conclave::frontend {
namespace {

using Messages = std::vector<v1::ChatMessage>;

void SetText(v1::ChatMessage& message, std::string text) {
  message.clear_content_parts();
  message.set_content(std::move(text));
}

void AppendText(v1::ChatMessage& message, std::string_view separator, std::string_view text) {
  if (!message.content_parts().empty()) SetText(message, TextOf(message));
  if (!message.content().empty() && !text.empty()) message.mutable_content()->append(separator);
  message.mutable_content()->append(text);
}

bool Instructs(const v1::ChatMessage& message) {
  return message.role() == "system" || message.role() == "developer";
}

bool IsUsers(const v1::ChatMessage& message) { return message.role() == "user"; }

bool IsToolResult(const v1::ChatMessage& message) { return message.role() == "tool"; }

// Each chosen message from `first` on stays in its place, and makes one turn with the user's
// messages beside it: templates often insist on taking turns.
void GiveToUser(bool (*chosen)(const v1::ChatMessage&), size_t first, std::string_view separator,
                Messages& messages) {
  Messages turns;
  bool follows_given = false;
  for (v1::ChatMessage& message : messages) {
    const bool is_given = turns.size() >= first && chosen(message);
    if (is_given) message.set_role("user");
    const bool joins = std::exchange(follows_given, is_given) || is_given;
    if (joins && message.role() == "user" && !turns.empty() && turns.back().role() == "user") {
      AppendText(turns.back(), separator, TextOf(message));
    } else {
      turns.push_back(std::move(message));
    }
  }
  messages = std::move(turns);
}

// As a turn of the user's, such a message would end the tool loop. Templates then drop the loop's
// reasoning, and with it the cached prefix.
void JoinInstructionsToResults(Messages& messages) {
  Messages kept;
  for (v1::ChatMessage& message : messages) {
    if (Instructs(message) && !kept.empty() && IsToolResult(kept.back())) {
      AppendText(kept.back(), "\n\n", TextOf(message));
    } else {
      kept.push_back(std::move(message));
    }
  }
  messages = std::move(kept);
}

// A later message is not moved to the start, where it would lose its meaning and spoil the cached
// prefix.
void RewriteSystem(Rewrites::System rewrite, Messages& messages) {
  if (rewrite == Rewrites::System::kAsGiven) return;
  const auto end = std::ranges::find_if_not(messages, Instructs);
  const bool keeps_first = rewrite == Rewrites::System::kJoined && end != messages.begin();
  if (keeps_first) {
    messages.front().set_role("system");
    for (const v1::ChatMessage& message : std::span(messages.begin() + 1, end)) {
      AppendText(messages.front(), "\n\n", TextOf(message));
    }
    messages.erase(messages.begin() + 1, end);
  }
  GiveToUser(Instructs, keeps_first ? 1 : 0, "\n\n", messages);
}

std::string IdFor(const std::string& id, const TemplateShapes& shapes) {
  if (!shapes.short_call_ids || id.size() == kShortCallIdBytes) return id;
  Digest digest(Digest::Algorithm::kSha256);
  digest.Add(id);
  return digest.Finish().substr(0, kShortCallIdBytes);
}

void WriteCallsInContent(text::CallDialect dialect, Messages& messages) {
  for (v1::ChatMessage& message : messages) {
    if (message.tool_calls().empty()) continue;
    std::vector<text::WholeCall> calls;
    for (const v1::ToolCall& call : message.tool_calls())
      calls.push_back({call.name(), ArgumentsOf(call)});
    AppendText(message, "\n", text::WriteCalls(dialect, calls));
    message.clear_tool_calls();
  }
}

void GiveResultsToUser(Messages& messages) {
  for (v1::ChatMessage& message : messages) {
    if (IsToolResult(message))
      SetText(message, "<tool_response>\n" + TextOf(message) + "\n</tool_response>");
  }
  GiveToUser(IsToolResult, 0, "\n", messages);
}

absl::StatusOr<OrderedJson> ToolsOf(const v1::Chat& chat, const TemplateShapes& shapes) {
  OrderedJson tools = OrderedJson::array();
  for (const v1::Tool& tool : chat.tools()) {
    OrderedJson function = {{"name", tool.name()}};
    if (tool.has_description() || shapes.is_harmony) function["description"] = tool.description();
    if (!tool.parameters_json().empty()) {
      ASSIGN_OR_RETURN(function["parameters"],
                       ParseObjectField(fmt::format("tools[{}].parameters", tools.size()),
                                        tool.parameters_json()));
    }
    if (tool.has_strict()) function["strict"] = tool.strict();
    tools.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return tools;
}

void AddToolVariables(OrderedJson tools, const TemplateShapes& shapes, OrderedJson& variables) {
  const std::optional<std::string> declared =
      shapes.reads_typescript_tools ? text::DeclareInTypeScript(tools) : std::nullopt;
  if (declared) variables["tools_ts_str"] = *declared;
  variables["tools"] = shapes.is_kimi ? OrderedJson(Json(tools)) : std::move(tools);
}

void DescribeInSystem(const OrderedJson& tools, text::CallDialect dialect, Messages& messages) {
  std::vector<std::string> lines;
  for (const OrderedJson& tool : tools) lines.push_back(tool["function"].dump());
  if (messages.front().role() != "system") messages.emplace(messages.begin())->set_role("system");
  AppendText(messages.front(), "\n\n", text::DescribeTools(dialect, lines));
}

OrderedJson ToVariable(const v1::ToolCall& call, const TemplateShapes& shapes) {
  OrderedJson arguments = ArgumentsOf(call);
  if (!shapes.arguments_as_string) {
    // Broken arguments stay a string, so that the conversation can go on.
    absl::StatusOr<OrderedJson> parsed = ParseOrderedJson(ArgumentsOf(call));
    if (parsed.ok() && parsed->is_object()) arguments = *std::move(parsed);
  }
  return {{"id", IdFor(call.id(), shapes)},
          {"type", "function"},
          {"function", {{"name", call.name()}, {"arguments", std::move(arguments)}}}};
}

OrderedJson ContentOf(const v1::ChatMessage& message, const TemplateShapes& shapes) {
  const auto learnt = shapes.content.find(message.role());
  const ContentShape shape = learnt == shapes.content.end() ? ContentShape() : learnt->second;
  OrderedJson parts = OrderedJson::array();
  const auto add_part = [&](const std::string& text) {
    parts.push_back({{"type", "text"}, {"text", text}});
  };
  if (shape.takes_many_parts && message.content_parts_size() > 1) {
    std::ranges::for_each(message.content_parts(), add_part);
    return parts;
  }
  std::string text = TextOf(message);
  if (text.empty() && !message.tool_calls().empty() && shapes.null_content_with_calls)
    return nullptr;
  if (shape.takes_string) return text;
  add_part(text);
  return parts;
}

OrderedJson ToVariable(const v1::ChatMessage& message, const TemplateShapes& shapes) {
  OrderedJson variable = {{"role", message.role()}, {"content", ContentOf(message, shapes)}};
  if (message.has_name()) variable["name"] = message.name();
  // Templates know it under either name.
  for (const char* name : {"reasoning", "reasoning_content"}) {
    if (message.has_reasoning()) variable[name] = message.reasoning();
  }
  if (message.has_reasoning() && shapes.is_harmony) variable["thinking"] = message.reasoning();
  for (const v1::ToolCall& call : message.tool_calls()) {
    variable["tool_calls"].push_back(ToVariable(call, shapes));
  }
  if (message.has_tool_call_id()) variable["tool_call_id"] = IdFor(message.tool_call_id(), shapes);
  return variable;
}

}  // namespace

absl::StatusOr<OrderedJson> Arrange(const v1::Chat& chat, const TemplateShapes& shapes,
                                    Rewrites rewrites, text::CallDialect dialect) {
  Messages messages(chat.messages().begin(), chat.messages().end());
  for (v1::ChatMessage& message : messages) {
    // It is OpenAI's older name for the role.
    if (message.role() == "function") message.set_role("tool");
    if (message.role() == "developer" && !shapes.knows_developer) message.set_role("system");
  }
  if (chat.adapt_roles()) {
    // Templates run a message's parts together.
    for (v1::ChatMessage& message : messages) SetText(message, TextOf(message));
    if (rewrites.system != Rewrites::System::kAsGiven) JoinInstructionsToResults(messages);
  }
  if (rewrites.calls != Rewrites::Calls::kAsGiven) WriteCallsInContent(dialect, messages);
  if (chat.continue_final_message()) {
    auto& parts = *messages.back().mutable_content_parts();
    (parts.empty() ? *messages.back().mutable_content() : *parts.rbegin()).append(kCutMark);
  }
  if (rewrites.calls == Rewrites::Calls::kWithUserResults) GiveResultsToUser(messages);
  if (shapes.is_kimi) NameToolsInCallIds(messages);
  if (shapes.is_harmony) SeparateCalls(messages);

  OrderedJson variables = {{"messages", OrderedJson::array()}};
  if (!chat.tools().empty()) {
    ASSIGN_OR_RETURN(OrderedJson tools, ToolsOf(chat, shapes));
    if (rewrites.describes_tools) {
      DescribeInSystem(tools, dialect, messages);
    } else {
      AddToolVariables(std::move(tools), shapes, variables);
    }
  }
  RewriteSystem(rewrites.system, messages);
  if (chat.adapt_roles() && shapes.insists_on_turns) GiveToUser(IsUsers, 0, "\n\n", messages);
  for (const v1::ChatMessage& message : messages) {
    variables["messages"].push_back(ToVariable(message, shapes));
  }
  return variables;
}

std::string ArgumentsOf(const v1::ToolCall& call) {
  return call.arguments().empty() || call.arguments() == "null" ? "{}" : call.arguments();
}

std::string TextOf(const v1::ChatMessage& message) {
  return message.content() + absl::StrJoin(message.content_parts(), "\n");
}

}  // namespace conclave::frontend
