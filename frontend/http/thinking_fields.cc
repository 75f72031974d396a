#include "frontend/http/thinking_fields.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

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
  RefuseOtherMembers(reasoning, {"effort", "enabled", "exclude", "max_tokens", "summary"});
  out.effort = reasoning["effort"].As<std::string>();
  out.is_on = reasoning["enabled"].As<bool>();
  if (!out.is_on && reasoning["max_tokens"].As<int32_t>() > 0) out.is_on = true;
  out.is_included = !reasoning["exclude"].As<bool>().value_or(false);
}

// DeepSeek's, GLM's and Anthropic's.
void ReadThinkingObject(const JsonField& thinking, Thinking& out) {
  RefuseOtherMembers(thinking, {"type", "budget_tokens", "clear_thinking"});
  out.is_on = IsThinkingOn(thinking);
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

bool IsThinkingOn(const JsonField& thinking) {
  const JsonField type = thinking["type"].Required();
  if (!type.IsAbsentOrAmong(R"(["enabled", "disabled", "adaptive"])")) {
    type.Mistyped(R"("enabled", "disabled" or "adaptive")");
  }
  return !type.IsAbsentOrAmong(R"(["disabled"])");
}

std::optional<int32_t> ReadThinkingBudget(const JsonField& body) {
  const JsonField plain = body.FirstGiven({"thinking_token_budget", "thinking_budget",
                                           "thinking_budget_tokens", "reasoning_budget_tokens"});
  if (plain.given()) return plain.As<int32_t>();
  for (const auto& [object, member] :
       {std::pair("thinking", "budget_tokens"), std::pair("reasoning", "max_tokens")}) {
    if (IsFlag(body[object])) continue;
    if (const std::optional<int32_t> budget = body[object][member].As<int32_t>()) return budget;
  }
  return std::nullopt;
}

}  // namespace conclave::frontend
