#pragma once

#include <algorithm>
#include <cstddef>

#include "base/arithmetic.h"
#include "kernels/cuda/scratch.h"

namespace conclave::cuda {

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

}  // namespace conclave::cuda
