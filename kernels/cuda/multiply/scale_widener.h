#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/encoding.h"

namespace conclave::kernels::cuda {

// Every type of scale becomes a float32 by the same few instructions, so that its type costs no
// branch: its fields are moved into place, and a multiply corrects the exponent's bias.
struct alignas(16) ScaleWidener {
  int shift = 0;
  uint32_t mask = 0xFFFFFFFF;
  uint32_t least = 0;
  float factor = 1;

  static constexpr ScaleWidener For(ScaleType type) {
    if (type == ScaleType::kBfloat16) return {.mask = 0xFFFF0000};
    if (type == ScaleType::kFloat16) return {.shift = 3, .mask = 0x8FFFE000, .factor = 0x1p112F};
    if (type == ScaleType::kFloat8) return {.shift = 4, .mask = 0x87F00000, .factor = 0x1p120F};
    // The least of these, 2^-127, is subnormal.
    if (type == ScaleType::kExponent) return {.shift = 1, .mask = 0x7F800000, .least = 1 << 22};
    return {};
  }

  // The scale is at the top of the word, and any bits may lie below it.
  constexpr float operator()(uint32_t word) const {
    const auto moved = static_cast<uint32_t>(static_cast<int32_t>(word) >> shift);
    return std::bit_cast<float>(std::max(moved & mask, least)) * factor;
  }
};

}  // namespace conclave::kernels::cuda
