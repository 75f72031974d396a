// Finds and reads the blocks of an FP8 KV cache, which float8_layout.h describes.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/float8_layout.h"

namespace conclave::kernels::cuda {

// In the cache, or a copy of one in shared memory.
struct Float8Block : Float8BlockLayout {
  __device__ static Float8Block Find(const PagedCache& cache, int table_offset, int kv_head,
                                     unsigned position) {
    const auto page_tokens = static_cast<unsigned>(cache.page_tokens);
    const ptrdiff_t page = __ldg(cache.page_table + table_offset + position / page_tokens);
    const ptrdiff_t run =
        page * (page_tokens / kBlockTokens) + position % page_tokens / kBlockTokens;
    const Float8BlockLayout layout{cache.head_size};
    return {layout, cache.pages + (run * cache.kv_heads + kv_head) * layout.bytes()};
  }

  // The codes of two neighbouring channels each.
  __device__ uint16_t* pairs(int row) const {
    return reinterpret_cast<uint16_t*>(data + row * head_size);
  }
  // A float32 ends with its bfloat16.
  __device__ __nv_bfloat16 scale(int row) const {
    return reinterpret_cast<const __nv_bfloat16*>(data + ScaleOffset(row + 1))[-1];
  }
  // A bfloat16 must hold it exactly.
  __device__ void SetScale(int row, float scale) const {
    if (scale_bytes() == sizeof(float)) {
      *reinterpret_cast<float*>(data + ScaleOffset(row)) = scale;
    } else {
      *reinterpret_cast<__nv_bfloat16*>(data + ScaleOffset(row)) = __float2bfloat16(scale);
    }
  }

  std::byte* data;
};

}  // namespace conclave::kernels::cuda
