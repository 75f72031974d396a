// Checks a request's sampling fields, and fills in their defaults.
#pragma once

#include <cstdint>
#include <string_view>

#include <absl/status/status.h>
#include <absl/types/span.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/choice.h"

namespace conclave::frontend {

struct ServedModel;

inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 4096;

// As in vLLM, a seed of -1 is none.
inline bool IsSeeded(const v1::Sampling& sampling) {
  return sampling.has_seed() && sampling.seed() != -1;
}

absl::Status CheckTokens(std::string_view field, absl::Span<const int32_t> tokens,
                         int vocabulary_size);
// The fields that shape the distribution, where they are set.
absl::Status CheckDistribution(const v1::Sampling& sampling);

// Sets what does not depend on the prompt.
absl::Status SetSampling(const v1::GenerateRequest& request, const ServedModel& model,
                         Choice& choice);
// Sets what does.
absl::Status SetLength(const v1::GenerateRequest& request, const ServedModel& model,
                       int64_t prompt_length, int max_model_len, Choice& choice);

}  // namespace conclave::frontend
