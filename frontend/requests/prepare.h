// Validates a call and turns it into choices.
#pragma once

#include <cstddef>
#include <vector>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/choice.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxChoicesPerCall = 2048;
// Each choice's prompt, at 4 bytes a token, and its settings are sent to a rank. Other requests
// wait behind them, so this bounds time, whatever memory there is.
inline constexpr size_t kMaxCallBytes = 128 << 20;

// Takes no time.
absl::StatusOr<CallShape> ShapeOf(const v1::GenerateRequest& request);

// Gives the choices in the order of their indices. It is slow, and touches no shared state but
// the memory of the thread's request. Any other error names the field, and is the client's fault.
absl::StatusOr<std::vector<Choice>> Prepare(const v1::GenerateRequest& request,
                                            const ServedModel& model, int max_model_len);

}  // namespace conclave::frontend
