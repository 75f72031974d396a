// The arithmetic of norming and rotating a head, which several kernels share.
#pragma once

#include <cmath>

namespace conclave::kernels::cuda {

__device__ inline float SumOfSquares(const float* values, int count, int first, int stride) {
  float sum = 0;
#pragma unroll 4
  for (int index = first; index < count; index += stride) {
    sum = fmaf(values[index], values[index], sum);
  }
  return sum;
}

__device__ inline float NormScale(float sum_of_squares, int width, float epsilon) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(width) + epsilon);
}

__device__ inline void Rotate(float& first, float& second, float cosine, float sine) {
  const float before = first;
  first = fmaf(-second, sine, before * cosine);
  second = fmaf(before, sine, second * cosine);
}

}  // namespace conclave::kernels::cuda
