// What a lane holds of a multiply's operands. weight_layout.h explains the terms.
#pragma once

#include <cstdint>

#include "kernels/cuda/multiply/weight_layout.h"
#include "kernels/cuda/runtime/activations.h"

namespace conclave::kernels::cuda {

// A lane's place in the fragments of a multiply.
__device__ inline int FragmentRow() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ inline int FragmentRun() { return static_cast<int>(threadIdx.x % 4); }

// A run of weights, as the sum of kTerms runs of bfloat16 pairs.
template <int kTerms>
struct WeightRun {
  uint32_t pairs[kTerms][kRunColumns / 2];
};

// What a decoder has unless it says otherwise. weight_decoders.h explains them.
struct DecoderDefaults {
  static constexpr int kTerms = 1;
  static constexpr int kSpanChunks = 1;
  static constexpr int kScaleSteps = 1;
  static constexpr bool kScalesSums = false;
  static constexpr bool kIsUsual = false;

  __device__ static auto Widen(auto scales) { return scales; }
};

}  // namespace conclave::kernels::cuda
