#include "frontend/http/thinking_fields.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace conclave::frontend {
namespace {

void RefuseOtherMembers(const JsonField& object, std::initializer_list<std::string_view> known) {
  object.ForEachMember([&](std::string_view name, const JsonField& member) {
    if (std::ranges::count(known, name) == 0 && member.given()) member.Refuse("is not supported");
  });
}

bool IsFlag(const JsonField& field) { return field.IsAbsentOrAmong("[true, false]"); }

// OpenRouter's. A summary is for models whose reasoning is hidden, and ours is returned whole.
void ReadReasoningObject(const JsonField& reasoning, Thinking& out) {
  RefuseOtherMembers(reasoning, {"effort", "enabled", "exclude", "summary"});
  out.effort = reasoning["effort"].As<std::string>();
  out.is_on = reasoning["enabled"].As<bool>();
  out.is_included = !reasoning["exclude"].As<bool>().value_or(false);
}

// DeepSeek's, GLM's and Anthropic's.
void ReadThinkingObject(const JsonField& thinking, Thinking& out) {
  RefuseOtherMembers(thinking, {"type", "clear_thinking"});
  const JsonField type = thinking["type"].Required();
  if (!type.IsAbsentOrAmong(R"(["enabled", "disabled", "adaptive"])")) {
    type.Mistyped(R"("enabled", "disabled" or "adaptive")");
  }
  out.is_on = !type.IsAbsentOrAmong(R"(["disabled"])");
  out.clears_earlier = thinking["clear_thinking"].As<bool>();
}

}  // namespace

Thinking ReadThinking(const JsonField& body) {
  Thinking out;
  if (!IsFlag(body["reasoning"])) ReadReasoningObject(body["reasoning"], out);
  if (!IsFlag(body["thinking"])) ReadThinkingObject(body["thinking"], out);
  for (const std::string_view name : {"reasoning", "think", "enable_thinking", "thinking"}) {
    const bool was_object = !IsFlag(body[name]) && (name == "reasoning" || name == "thinking");
    if (body[name].given() && !was_object) out.is_on = body[name].As<bool>();
  }
  if (const auto effort = body["reasoning_effort"].As<std::string>()) out.effort = effort;
  if (!out.is_on && out.effort) out.is_on = *out.effort != "none";
  out.is_included = body["include_reasoning"].As<bool>().value_or(out.is_included);
  return out;
}

}  // namespace conclave::frontend
