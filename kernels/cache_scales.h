// How every device chooses the scales of an FP8 KV cache.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/narrow_float.h"
#include "kernels/host_device.h"

namespace conclave::kernels {

// Ordered like the magnitudes, with NaN above them all.
constexpr uint32_t MagnitudeBits(float value) {
  return std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
}

// For one head's key, or value: the smallest bfloat16 under which no channel saturates, given their
// largest MagnitudeBits. It is NaN if a channel is not finite, or so large that its code might
// stand for infinity.
constexpr float CacheScale(uint32_t largest) {
  if (largest >= MagnitudeBits(0x1p127F)) return std::numeric_limits<float>::quiet_NaN();
  // With this floor, no code stands for a subnormal number.
  const float exact = std::max(std::bit_cast<float>(largest), 0x1p-100F) / kLargestFloat8;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(exact) + 0xFFFF) & 0xFFFF0000);
}

// For a run of channels in an MLA row: the least power of two that brings the run's `largest`
// magnitude within kLargestFloat8. DeepSeek V4 was trained with such scales, and with them every
// stored value is also a bfloat16. Infinity and NaN are their own scales, and so spoil the whole
// run.
CONCLAVE_HOST_DEVICE inline float LatentScale(float largest) {
  constexpr float kLeastMagnitude = 0x1p-100F;  // no stored value is then subnormal
  constexpr int kCodeExponent = 9;
  if (!(largest < INFINITY)) return largest;
  int exponent = 0;
  const float fraction = frexpf(fmaxf(largest, kLeastMagnitude), &exponent);
  const bool fits = fraction * (1 << kCodeExponent) <= kLargestFloat8;
  return ldexpf(fits ? 1.0F : 2.0F, exponent - kCodeExponent);
}

}  // namespace conclave::kernels
