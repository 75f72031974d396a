// The randomness of sampling, which every device shares. A row draws the kept token with the
// largest logit / temperature + GumbelNoise(UniformNoise(NoiseKey(seed, position), token)), which
// follows the softmax exactly. Draws share no state, so any rank can repeat any of them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/host_device.h"

namespace conclave::kernels {

// Output number `index` of the SplitMix64 generator that starts at `state`.
CONCLAVE_HOST_DEVICE constexpr uint64_t SplitMix64(uint64_t state, uint64_t index) {
  uint64_t bits = state + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// The seed is mixed first, so that no two seeds give one stream at shifted positions.
CONCLAVE_HOST_DEVICE constexpr uint64_t NoiseKey(uint64_t seed, int32_t position) {
  return SplitMix64(SplitMix64(seed, 0), position);
}

// The midpoint of one of 2^52 equal steps, so never 0 or 1.
CONCLAVE_HOST_DEVICE constexpr double UniformFromBits(uint64_t bits) {
  return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
}

CONCLAVE_HOST_DEVICE constexpr double UniformNoise(uint64_t key, int32_t token) {
  return UniformFromBits(SplitMix64(key, token));
}

// Standard Gumbel noise, between -3.7 and 36.8. Small uniforms give the large values that let an
// unlikely token win, and log1p keeps their resolution. The noise is at most -log(uniform), by
// which most tokens can be ruled out without a logarithm.
CONCLAVE_HOST_DEVICE inline double GumbelNoise(double uniform) {
  return -std::log(-std::log1p(-uniform));
}

}  // namespace conclave::kernels
