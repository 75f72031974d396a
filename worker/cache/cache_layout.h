// How a model's KV cache divides into paged pools, and what it costs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/encoding.h"
#include "model/model_description.h"

namespace conclave::worker {

// How far a commit may fall short of what was reserved: by the drafts that were rejected, and by
// the room for the next ones.
inline constexpr int kMaxUncommittedTokens = 8;

// Stores with one retention and one size of page share a pool. A page of the pool holds the same
// tokens of a sequence in each of them.
struct PoolLayout {
  int window = 0;  // how many of the latest tokens are kept; 0 keeps all
  // Unless this is 0, the pool holds what one step carries to the next. Its window then
  // moves by whole runs of this many tokens, and tokens that no later step reads get no page.
  int run = 0;
  int pages_per_block = 1;
  size_t page_bytes = 0;  // in all its stores
  int pages = 0;
  // Whether a page is one row, such as a recurrent state, which only its last token writes.
  bool has_whole_pages = false;

  // The first token that the one at `position` reads.
  int FirstTokenRead(int position) const;
};

// One layer's rows of one kind, and where they lie.
struct StoreLayout {
  int layer = 0;
  model::StoreSpec spec;
  int pool = 0;
  size_t page_bytes = 0;
};

struct CacheLayout {
  Encoding encoding = Encoding::kBfloat16;
  int block_tokens = 0;
  int lookahead = 0;              // see ModelBasics::cache_lookahead
  std::vector<PoolLayout> pools;  // the first has one page for each block
  std::vector<StoreLayout> stores;
  size_t slot_bytes = 0;  // what a running sequence has in SlotStorage

  int PageTokens(const PoolLayout& pool) const { return block_tokens / pool.pages_per_block; }
  // In a model that compresses or has a recurrent state, the windows take far more than the rest of
  // a token. They then count as each sequence's fixed state, which is published only at a few block
  // boundaries.
  bool IsFixedState(const PoolLayout& pool) const;

  // The pool by whose pages a block is said to be cached: the first that keeps everything, if any.
  int LeadingPool() const;

  uint64_t TotalBytes() const;
  // What a token takes, apart from fixed state, while it is within every window.
  size_t BytesPerToken() const;
  // What one sequence's block takes in its page tables.
  size_t TableBytesPerBlock() const;
  // What so many sequences take whatever their lengths: their slots, and the most that Resize gives
  // to fixed state.
  uint64_t FixedBytes(int max_sequences, int max_step_tokens) const;

  // Gives the pools pages for `tokens`, a multiple of block_tokens. A window's pool gets no more
  // than `max_sequences` can hold at once in steps of `max_step_tokens`.
  void Resize(int64_t tokens, int max_sequences, int max_step_tokens);
};

// A block must hold whole entries, so its size is a multiple of this.
int LargestCompressionRatio(const model::ModelDescription& model);

// The pools have no pages yet.
CacheLayout LayOutCache(const model::ModelDescription& model, Encoding encoding, int block_tokens);

}  // namespace conclave::worker
