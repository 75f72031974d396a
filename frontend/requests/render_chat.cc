#include "frontend/requests/render_chat.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/unicode.h"
#include "frontend/api/field_error.h"
#include "frontend/api/json_field.h"
#include "frontend/chat/stand_in.h"

namespace conclave::frontend {
namespace {

absl::Status CheckMessages(const v1::Chat& chat) {
  if (chat.messages().empty()) return BadField("messages", "is empty");
  for (int index = 0; index < chat.messages_size(); ++index) {
    const v1::ChatMessage& message = chat.messages(index);
    const auto field = [&](const char* name) {
      return fmt::format("messages[{}].{}", index, name);
    };
    if (message.role().empty()) return BadField(field("role"), "is required");
    if (!message.content().empty() && !message.content_parts().empty()) {
      return BadField(field("content_parts"), "cannot be combined with content");
    }
    if (message.role() != "assistant" && !message.reasoning().empty()) {
      return BadField(field("reasoning"), "is only for the assistant's messages");
    }
  }
  if (chat.continue_final_message() && chat.add_generation_prompt()) {
    return BadField("continue_final_message", "cannot be combined with add_generation_prompt");
  }
  return absl::OkStatus();
}

// All but the messages and the tools.
absl::StatusOr<OrderedJson> VariablesOf(const v1::Chat& chat, const ServedModel& model) {
  OrderedJson variables = *model.template_variables;
  if (chat.has_add_generation_prompt() || chat.continue_final_message()) {
    variables["add_generation_prompt"] = chat.add_generation_prompt();
  }
  if (chat.template_variables_json().empty()) return variables;
  ASSIGN_OR_RETURN(const OrderedJson given,
                   ParseObjectField("template_variables_json", chat.template_variables_json()));
  variables.update(given);
  return variables;
}

// gpt-oss always reasons, and its template would print a level that the model has never seen.
void ChooseHarmonyEffort(OrderedJson& variables) {
  const OrderedJson asked = variables.value("reasoning_effort", OrderedJson());
  const bool is_off = variables.value("enable_thinking", OrderedJson()) == false;
  if (asked == "none" || asked == "minimal" || (asked.is_null() && is_off)) {
    variables["reasoning_effort"] = "low";
  } else if (asked == "xhigh" || asked == "max") {
    variables["reasoning_effort"] = "high";
  }
}

absl::StatusOr<std::string> CutAtMark(std::string_view prompt) {
  const size_t mark = prompt.rfind(kCutMark.substr(0, kCutMark.size() - 1));
  if (mark == std::string_view::npos) {
    return BadField("continue_final_message",
                    "cannot be met, since the chat template leaves that message out");
  }
  const bool trims = !prompt.substr(mark).starts_with(kCutMark);
  const std::string_view kept = prompt.substr(0, mark);
  return std::string(trims ? TrimEnd(kept, IsWhiteSpace) : kept);
}

// Those that can make a difference to the chat, the least change first.
std::vector<Rewrites> RewritesFor(const v1::Chat& chat, const TemplateShapes& shapes) {
  using Calls = Rewrites::Calls;
  using System = Rewrites::System;
  const auto has_role = [&](std::string_view role) {
    return std::ranges::find(chat.messages(), role, &v1::ChatMessage::role) !=
           chat.messages().end();
  };
  const bool has_calls = has_role("tool") || has_role("function") ||
                         std::ranges::any_of(chat.messages(), &v1::ChatMessage::tool_calls_size);
  const bool instructs = has_role("system") || has_role("developer");
  const bool has_tools = OffersTools(chat);
  std::vector<Rewrites> all;
  for (const bool describes : {false, true}) {
    if (describes ? !has_tools : has_tools && !shapes.shows_tools) continue;
    for (const Calls calls : {Calls::kAsGiven, Calls::kInContent, Calls::kWithUserResults}) {
      if (calls != Calls::kAsGiven && !has_calls) continue;
      if (!instructs || !chat.adapt_roles() || !shapes.misplaces_late_system) {
        all.push_back({System::kAsGiven, calls, describes});
      }
      if (!instructs && !describes) continue;
      all.push_back({System::kJoined, calls, describes});
      all.push_back({System::kFromUser, calls, describes});
    }
  }
  return all;
}

// Keys too, since templates show those of tools and of arguments.
void EscapeTexts(const text::Tokenizer& tokenizer, OrderedJson& value) {
  if (value.is_string()) {
    value = tokenizer.Escape(value.get_ref<const std::string&>());
  } else if (value.is_array()) {
    for (OrderedJson& item : value) EscapeTexts(tokenizer, item);
  } else if (value.is_object()) {
    OrderedJson::object_t members;
    members.reserve(value.size());
    for (auto& [key, member] : value.get_ref<OrderedJson::object_t&>()) {
      EscapeTexts(tokenizer, member);
      // The keys still differ, so no search for an equal one is needed.
      members.emplace_back(tokenizer.Escape(key), std::move(member));
    }
    value = std::move(members);
  }
}

struct Renderer {
  const ChatFormat& format;
  const text::Tokenizer& tokenizer;
  text::CallDialect dialect;
  OrderedJson common_variables;

  absl::StatusOr<std::string> Render(const v1::Chat& chat, Rewrites rewrites) const {
    ASSIGN_OR_RETURN(OrderedJson variables, Arrange(chat, format.shapes, rewrites, dialect));
    for (const auto& [name, value] : common_variables.items()) {
      if (!variables.contains(name)) variables[name] = value;
    }
    if (format.shapes.escapes_text) EscapeTexts(tokenizer, variables);
    absl::StatusOr<std::string> prompt = format.chat_template->Render(variables);
    RETURN_IF_ERROR(Blaming("messages", prompt.status()));
    return chat.continue_final_message() ? CutAtMark(*prompt) : std::move(prompt);
  }

  absl::Status CheckDocuments(const v1::Chat& chat, Rewrites rewrites,
                              std::string_view prompt) const {
    if (common_variables["documents"].empty()) return absl::OkStatus();
    Renderer without = *this;
    without.common_variables["documents"] = nullptr;
    if (without.Render(chat, rewrites).value_or("") != prompt) return absl::OkStatus();
    return BadField("documents",
                    "would not reach the model, since its chat template does not show them. Put "
                    "them in a message");
  }

  absl::StatusOr<std::string> RenderWhole(const v1::Chat& chat) const {
    const StandIn stand_in(chat);
    const std::vector<Rewrites> candidates = RewritesFor(chat, format.shapes);
    std::optional<std::string> lost;
    for (const Rewrites rewrites : candidates) {
      const absl::StatusOr<std::string> marks = Render(stand_in.chat(), rewrites);
      if (!marks.ok()) continue;
      lost = stand_in.FirstLost(*marks);
      if (lost) continue;
      RETURN_IF_ERROR(CheckDocuments(stand_in.chat(), rewrites, *marks));
      // The template may still fail on what the marks stand for, such as an unusual schema.
      if (absl::StatusOr<std::string> prompt = Render(chat, rewrites); prompt.ok()) return prompt;
    }
    if (!lost) return Render(chat, candidates.front());  // for the template's own complaint
    return BadField(*lost,
                    "would not reach the model, since its chat template leaves it out. Check the "
                    "message's role and place");
  }

  std::vector<std::string> RenderEveryWay(const v1::Chat& chat) const {
    const StandIn stand_in(chat);
    std::vector<std::string> prompts;
    for (const Rewrites rewrites : RewritesFor(chat, format.shapes)) {
      const absl::StatusOr<std::string> marks = Render(stand_in.chat(), rewrites);
      if (!marks.ok() || stand_in.FirstLost(*marks)) continue;
      absl::StatusOr<std::string> prompt = Render(chat, rewrites);
      if (prompt.ok()) prompts.push_back(*std::move(prompt));
    }
    return prompts;
  }
};

const absl::StatusOr<ChatFormat>& FormatFor(const v1::Chat& chat, const ServedModel& model) {
  return chat.tools().empty() ? model.chat_format : model.tool_chat_format;
}

absl::StatusOr<Renderer> RendererFor(const v1::Chat& chat, const ServedModel& model) {
  const absl::StatusOr<ChatFormat>& format = FormatFor(chat, model);
  RETURN_IF_ERROR(format.status());
  RETURN_IF_ERROR(CheckMessages(chat));
  ASSIGN_OR_RETURN(OrderedJson variables, VariablesOf(chat, model));
  if (format->shapes.is_harmony) ChooseHarmonyEffort(variables);
  return Renderer{*format, *model.tokenizer, model.output_format.dialect, std::move(variables)};
}

}  // namespace

absl::StatusOr<std::string> RenderChat(const v1::Chat& chat, const ServedModel& model) {
  ASSIGN_OR_RETURN(const Renderer renderer, RendererFor(chat, model));
  return renderer.RenderWhole(chat);
}

bool RendersEscaped(const v1::Chat& chat, const ServedModel& model) {
  const absl::StatusOr<ChatFormat>& format = FormatFor(chat, model);
  return format.ok() && format->shapes.escapes_text;
}

std::vector<std::string> RenderChatEveryWay(const v1::Chat& chat, const ServedModel& model) {
  const absl::StatusOr<Renderer> renderer = RendererFor(chat, model);
  return renderer.ok() ? renderer->RenderEveryWay(chat) : std::vector<std::string>();
}

}  // namespace conclave::frontend
