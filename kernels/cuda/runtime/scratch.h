// Working memory for the operations that take more than one kernel.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/arithmetic.h"

namespace conclave::kernels::cuda {

// One fixed allocation of the device's. Its contents are unspecified at the start of an operation.
// Its size affects no result: an operation that could use more is slower without it.
struct Scratch {
  std::byte* data = nullptr;
  size_t bytes = 0;
};

// At Qwen3-30B-A3B's shapes: split attention over a million tokens, or 100 rows of logits.
inline constexpr size_t kScratchBytes = size_t{64} << 20;

// Cuts arrays from a scratch, each aligned to 256 bytes as the scratch is.
class ScratchCutter {
 public:
  explicit ScratchCutter(Scratch scratch) : left_(scratch) {}

  // An array that does not fit leaves no bytes, and must not be used.
  template <typename Value>
  Value* Take(size_t count) {
    const size_t bytes = std::min(RoundUp(sizeof(Value) * count, size_t{256}), left_.bytes);
    auto* taken = reinterpret_cast<Value*>(left_.data);
    left_ = {left_.data + bytes, left_.bytes - bytes};
    return taken;
  }

  size_t bytes_left() const { return left_.bytes; }

 private:
  Scratch left_;
};

}  // namespace conclave::kernels::cuda
