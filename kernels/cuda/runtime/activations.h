// Reads and writes activations, which on a GPU are float32 or bfloat16. All arithmetic on them is
// in float32, and a value is rounded once, when it is stored.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/operands.h"

namespace conclave::kernels::cuda {

__device__ inline uint32_t RoundPair(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

__device__ inline float2 WidenPair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

// A pointer to values whose type is known only at run time. The branch on it is the same for all
// threads, and costs little in a kernel that waits for memory.
struct Values {
  void* data = nullptr;
  Encoding type = Encoding::kFloat32;

  constexpr bool is_float32() const { return type == Encoding::kFloat32; }
  constexpr Values operator+(ptrdiff_t count) const {
    return {static_cast<std::byte*>(data) + count * (is_float32() ? 4 : 2), type};
  }

  __device__ float operator[](ptrdiff_t index) const {
    if (is_float32()) return static_cast<const float*>(data)[index];
    return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
  }
  __device__ void Store(ptrdiff_t index, float value) const {
    if (is_float32()) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
    }
  }

  // Values 2 * pair and the next, which must be aligned as a pair.
  __device__ float2 Pair(ptrdiff_t pair) const {
    if (is_float32()) return static_cast<const float2*>(data)[pair];
    return WidenPair(static_cast<const uint32_t*>(data)[pair]);
  }
  __device__ void StorePair(ptrdiff_t pair, float2 values) const {
    if (is_float32()) {
      static_cast<float2*>(data)[pair] = values;
    } else {
      static_cast<uint32_t*>(data)[pair] = RoundPair(values.x, values.y);
    }
  }
};

constexpr Values RowOf(Rows rows, ptrdiff_t row) {
  return Values{rows.data, rows.type} + row * rows.width;
}

}  // namespace conclave::kernels::cuda
