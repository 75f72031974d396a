// How keys and values lie in an FP8 KV cache.
//
// A page is a run of blocks, one for each head of each kBlockTokens positions. A block holds
// codes[keys, then values][kBlockTokens][head_size], then a bfloat16 scale for each of those rows.
// Whatever the head size, that is a whole number of chunks.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>

#include "base/cache_rows.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// In the cache, or a copy of one in shared memory.
struct Float8Block {
  static constexpr int kBlockTokens = kPageTokenMultiple;
  // Row r is a key, and row kBlockTokens + r is its value.
  static constexpr int kRows = 2 * kBlockTokens;

  static constexpr int Bytes(int head_size) {
    return kRows * static_cast<int>(CachedHeadBytes(Encoding::kFloat8, head_size));
  }

  __device__ static Float8Block Find(const PagedCache& cache, int table_offset, int kv_head,
                                     unsigned position) {
    const auto page_tokens = static_cast<unsigned>(cache.page_tokens);
    const ptrdiff_t page = __ldg(cache.page_table + table_offset + position / page_tokens);
    const ptrdiff_t run =
        page * (page_tokens / kBlockTokens) + position % page_tokens / kBlockTokens;
    return {cache.pages + (run * cache.kv_heads + kv_head) * Bytes(cache.head_size),
            cache.head_size};
  }

  // The codes of two neighbouring channels each.
  __device__ uint16_t* pairs(int row) const {
    return reinterpret_cast<uint16_t*>(data + row * head_size);
  }
  __device__ __nv_bfloat16& scale(int row) const {
    return reinterpret_cast<__nv_bfloat16*>(pairs(kRows))[row];
  }

  std::byte* data;
  int head_size;
};

}  // namespace conclave::kernels::cuda
