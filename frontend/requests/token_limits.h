// Turns allowed_token_ids, bad_words and thinking_token_budget into what a rank enforces.
#pragma once

#include <cstddef>

#include <absl/status/status.h>

#include "conclave/control/control.pb.h"
#include "conclave/v1/inference.pb.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

// Each is compared with the output at every step.
inline constexpr int kMaxBadWords = 1024;
inline constexpr size_t kMaxBadWordBytes = 256;

// Sets the first two, and checks the third.
absl::Status SetTokenLimits(const v1::Sampling& asked, const ServedModel& model,
                            control::Decoding& decoding);

inline bool HasReasoningBudget(const v1::Sampling& asked) {
  return asked.has_thinking_token_budget() && asked.thinking_token_budget() >= 0;
}
// `start` is where the prompt leaves the output. One that cannot reason needs no budget.
absl::Status SetReasoningBudget(const v1::Sampling& asked, const ServedModel& model,
                                text::ReplyStart start, bool reads_calls,
                                control::Decoding& decoding);

}  // namespace conclave::frontend
