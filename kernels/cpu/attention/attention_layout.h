// How the CPU lays out a page of the cache, and how it cuts attention into tasks.
#pragma once

#include <cstddef>

#include "base/cache_rows.h"
#include "kernels/operands.h"

namespace conclave::kernels::cpu {

// A page is a run of blocks, one for each head of each kBlockTokens positions. A block holds
// values[kBlockTokens][head_size], then keys[head_size][kBlockTokens]. The keys are transposed so
// that a lane owns one position's score. They come second so that a vector that overhangs the last
// value still lies within the block. In FP8 the scales follow: those of the keys, then the values'.
inline constexpr int kBlockTokens = kPageTokenMultiple;

struct CacheBlock {
  std::byte* values;
  std::byte* keys;
  std::byte* scales;
};

inline CacheBlock FindBlock(const PagedCache& cache, const SequenceRows& sequence, int head,
                            int position) {
  const size_t page = cache.page_table[sequence.table_offset + position / cache.page_tokens];
  const size_t token = page * cache.page_tokens + position % cache.page_tokens;
  const size_t half_bytes = BytesPerValue(cache.encoding) * kBlockTokens * cache.head_size;
  const size_t block_bytes = CachedHeadBytes(cache.encoding, cache.head_size) * 2 * kBlockTokens;
  std::byte* block = cache.pages + (token / kBlockTokens * cache.kv_heads + head) * block_bytes;
  return {block, block + half_bytes, block + 2 * half_bytes};
}

// Some consecutive queries of one sequence that read one key head. Query q is head `q % group` of
// that key head's group, in the sequence's row `q / group`.
struct AttentionTask {
  Rows queries;
  Rows out;
  const PagedCache& cache;
  AttentionParams params;
  const SequenceRows& sequence;
  int kv_head;
  int group;
  int first_query;
  int query_count;
};

inline constexpr int kMaxTaskQueries = 48;

}  // namespace conclave::kernels::cpu
