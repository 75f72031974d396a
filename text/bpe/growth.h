#pragma once

#include <cstddef>

#include "base/status.h"

namespace conclave::text::bpe {

// Stages that each multiply a text would let a small file exhaust the memory. The most that a real
// tokenizer does is NFKD's 11 times, doubled by spelling the bytes.
inline absl::Status CheckGrowth(size_t original_bytes, size_t bytes) {
  constexpr size_t kMaxFactor = 32;
  constexpr size_t kMaxAddedBytes = 256;
  if (bytes <= kMaxFactor * original_bytes + kMaxAddedBytes) return absl::OkStatus();
  return InvalidArgument("the tokenizer makes a text more than {} times as long", kMaxFactor);
}

}  // namespace conclave::text::bpe
