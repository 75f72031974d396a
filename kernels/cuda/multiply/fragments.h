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

}  // namespace conclave::kernels::cuda
