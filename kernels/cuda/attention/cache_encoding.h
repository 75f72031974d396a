// How keys and values lie in a 16-bit KV cache, and how they reach the tensor cores.
//
// A page is [kv_heads][keys, then values][page_tokens][head_size]. An encoding is a codec: a class
// with the members of Bfloat16Cache. Attention sees only the 16-bit operands that it decodes to.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/ptx.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// A chunk is the 16 bytes of operands that a copy writes and that a matrix load reads as one row.
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkChannels = 8;

// The encodings that are stored as the tensor cores take them.
struct SixteenBitCache {
  // Two neighbouring channels, as they are stored.
  using Pair = uint32_t;

  // Decodes a chunk into shared memory, by the next WaitForCopies. It is zeros unless `valid`.
  __device__ static void DecodeChunk(void* to, const Pair* from, bool valid) {
    CopyAsync16(to, from, valid);
  }
  // For heads that are not made of whole chunks.
  __device__ static uint32_t DecodePair(Pair pair) { return pair; }
};

struct Bfloat16Cache : SixteenBitCache {
  __device__ static uint32_t ToOperands(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  __device__ static Pair Encode(float first, float second) { return ToOperands(first, second); }
  __device__ static bool IsFinite(Pair pair) {
    return (~pair & 0x7F80) != 0 && (~pair & 0x7F800000) != 0;
  }
  __device__ static void Multiply(float (&sums)[4], const uint32_t (&a)[4],
                                  const uint32_t (&b)[2]) {
    MmaBfloat16(sums, a, b);
  }
};

struct Float16Cache : SixteenBitCache {
  __device__ static uint32_t ToOperands(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
  __device__ static Pair Encode(float first, float second) { return ToOperands(first, second); }
  __device__ static bool IsFinite(Pair pair) {
    return (~pair & 0x7C00) != 0 && (~pair & 0x7C000000) != 0;
  }
  __device__ static void Multiply(float (&sums)[4], const uint32_t (&a)[4],
                                  const uint32_t (&b)[2]) {
    MmaFloat16(sums, a, b);
  }
};

// Calls visit(codec), if the encoding has a codec.
template <typename Visit>
void VisitCacheCodec(Encoding encoding, Visit visit) {
  if (encoding == Encoding::kBfloat16) visit(Bfloat16Cache());
  if (encoding == Encoding::kFloat16) visit(Float16Cache());
}

// The pairs from a position's key to its value.
__device__ inline int PairsToValue(const PagedCache& cache) {
  return cache.page_tokens * (cache.head_size / 2);
}

template <typename Codec>
__device__ typename Codec::Pair* FindKey(const PagedCache& cache, int table_offset, int kv_head,
                                         unsigned position) {
  const auto page_tokens = static_cast<unsigned>(cache.page_tokens);
  const ptrdiff_t page = __ldg(cache.page_table + table_offset + position / page_tokens);
  return reinterpret_cast<typename Codec::Pair*>(cache.pages) +
         (page * cache.kv_heads + kv_head) * 2 * PairsToValue(cache) +
         position % page_tokens * (cache.head_size / 2);
}

}  // namespace conclave::kernels::cuda
