// Reads what a chat request says about thinking, in any API's spelling.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "frontend/api/json_field.h"

namespace conclave::frontend {

// What is absent is left to the template and the server's defaults.
struct Thinking {
  std::optional<bool> is_on;  // by a switch, or else by the effort
  std::optional<std::string> effort;
  std::optional<bool> clears_earlier;  // GLM's clear_thinking
  bool is_included = true;             // in the response
};

Thinking ReadThinking(const JsonField& body);
// For an object with a `type`, such as Anthropic's.
bool IsThinkingOn(const JsonField& thinking);
// See v1::Sampling::thinking_token_budget.
std::optional<int32_t> ReadThinkingBudget(const JsonField& body);

}  // namespace conclave::frontend
