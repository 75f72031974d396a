// What a lane holds of a multiply's operands. weight_layout.h explains the terms.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <cstring>

#include "kernels/cuda/multiply/weight_layout.h"

namespace conclave::kernels::cuda {

// A lane's place in the fragments of a multiply.
__device__ inline int FragmentRow() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ inline int FragmentRun() { return static_cast<int>(threadIdx.x % 4); }

// A run of weights, as the sum of kTerms runs of bfloat16 pairs.
template <int kTerms>
struct WeightRun {
  uint32_t pairs[kTerms][kRunColumns / 2];
};

__device__ inline uint32_t RoundPair(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  uint32_t bits = 0;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

}  // namespace conclave::kernels::cuda
