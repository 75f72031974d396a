// How keys and values lie in an FP8 KV cache.
//
// A page is a run of blocks, one for each head of each kBlockTokens positions. A block holds
// codes[keys, then values][kBlockTokens][head_size], then a scale for each of those rows. Whatever
// the head size, that is a whole number of chunks.
#pragma once

#include "base/cache_rows.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct Float8BlockLayout {
  static constexpr int kBlockTokens = kPageTokenMultiple;
  // Row r is a key, and row kBlockTokens + r is its value.
  static constexpr int kRows = 2 * kBlockTokens;

  int head_size;

  // A scale is a bfloat16, or the float32 of the same value.
  constexpr int scale_bytes() const { return static_cast<int>(CacheScaleBytes(head_size)); }
  constexpr int ScaleOffset(int row) const { return kRows * head_size + row * scale_bytes(); }
  constexpr int bytes() const { return ScaleOffset(kRows); }
};

}  // namespace conclave::kernels::cuda
