// Copies of 4-bit weights in the types that Hopper's tensor cores multiply.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "base/arithmetic.h"
#include "kernels/expert_format.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

constexpr bool IsWidened(ExpertFormat format) {
  return format == ExpertFormat::kMxfp4 || format == ExpertFormat::kFourBit;
}

// Matrices of one shape, whose ExpertFormatOf IsWidened. Each becomes what PackMatrix makes of
// bfloat16, or else of block FP8 with dense scales.
//
// As bfloat16, a weight is rounded once. As FP8, a block gets a power of two for its scale, and
// MXFP4 loses no bit in any group whose scale is within 2^14 of the block's largest.
struct Widening {
  Matrix* sources = nullptr;  // in device memory; one with no data is passed over
  int count = 0;
  std::byte* to = nullptr;
  int rows = 0;
  int columns = 0;
  bool is_float8 = false;

  constexpr size_t value_bytes() const { return size_t{is_float8 ? 1U : 2U} * rows * columns; }
  constexpr size_t matrix_bytes() const {
    const size_t blocks = DivideRoundingUp(rows, kScaleBlock) * (columns / kScaleBlock);
    return RoundUp(value_bytes() + (is_float8 ? sizeof(float) * blocks : 0), size_t{256});
  }
  constexpr std::byte* values(int matrix) const { return to + matrix * matrix_bytes(); }
  __device__ float* scales(int matrix) const {
    return reinterpret_cast<float*>(values(matrix) + value_bytes());
  }
};

void Widen(cudaStream_t stream, const Widening& job);

}  // namespace conclave::kernels::cuda
