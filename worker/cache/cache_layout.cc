#include "worker/cache/cache_layout.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/status.h"
#include "worker/cache/slot_storage.h"

namespace conclave::worker {
namespace {

// A token's compressor state is many times the size of what remains of it, so its pages are small.
// Smaller ones would lengthen the page tables.
constexpr int kStatePageTokens = kTokensPerState;

// For a pool that has a window.
int64_t MostPagesHeld(const CacheLayout& layout, const PoolLayout& pool, int64_t max_sequences,
                      int max_step_tokens) {
  const int page_tokens = layout.PageTokens(pool);
  const int64_t for_snapshot =
      layout.IsFixedState(pool) ? DivideRoundingUp(pool.window - pool.run, page_tokens) : 0;
  // A window that starts inside a page reaches into one more.
  if (pool.run == 0) {
    const int64_t per_sequence = DivideRoundingUp(pool.window, page_tokens) + 1 + for_snapshot;
    return per_sequence * max_sequences +
           DivideRoundingUp(max_step_tokens + kMaxUncommittedTokens, page_tokens);
  }
  // A sequence that decodes holds the state that it replays from and perhaps the next, and its
  // snapshot stays for others. One in a long step may write four.
  if (pool.has_whole_pages) return 3 * max_sequences + 4;
  // In a long step, a sequence holds both the state that it began with and the one that it ends in.
  const int64_t per_sequence =
      DivideRoundingUp(pool.window + kMaxUncommittedTokens, page_tokens) + 1 + for_snapshot;
  return per_sequence * (max_sequences + 1);
}

void AddStore(int layer, const model::StoreSpec& spec, CacheLayout& layout) {
  auto pool = std::ranges::find_if(layout.pools, [&](const PoolLayout& candidate) {
    return candidate.window == spec.window && candidate.run == spec.run &&
           candidate.has_whole_pages == spec.is_state;
  });
  if (pool == layout.pools.end()) {
    const int pages_per_block = spec.run > 0 ? layout.block_tokens / kStatePageTokens : 1;
    pool = layout.pools.insert(pool, {spec.window, spec.run, pages_per_block});
    pool->has_whole_pages = spec.is_state;
  }
  const size_t page_bytes = spec.row_bytes * (layout.PageTokens(*pool) / spec.tokens_per_row);
  pool->page_bytes += page_bytes;
  layout.stores.push_back({layer, spec, static_cast<int>(pool - layout.pools.begin()), page_bytes});
}

}  // namespace

int PoolLayout::FirstTokenRead(int position) const {
  const int stride = std::max(run, 1);
  return window == 0 ? 0 : std::max(0, position / stride * stride + stride - window);
}

bool CacheLayout::IsFixedState(const PoolLayout& pool) const {
  return pool.window > 0 &&
         std::ranges::any_of(pools, [](const PoolLayout& each) { return each.run > 0; });
}

int CacheLayout::LeadingPool() const {
  const auto full = std::ranges::find(pools, 0, &PoolLayout::window);
  return full == pools.end() ? 0 : static_cast<int>(full - pools.begin());
}

uint64_t CacheLayout::TotalBytes() const {
  uint64_t bytes = 0;
  for (const PoolLayout& pool : pools) bytes += pool.page_bytes * pool.pages;
  return bytes;
}

size_t CacheLayout::BytesPerToken() const {
  size_t block_bytes = 0;
  for (const PoolLayout& pool : pools) {
    if (!IsFixedState(pool)) block_bytes += pool.page_bytes;
  }
  return DivideRoundingUp(block_bytes, block_tokens);
}

size_t CacheLayout::TableBytesPerBlock() const {
  size_t pages = 0;
  for (const PoolLayout& pool : pools) pages += pool.pages_per_block;
  return pages * sizeof(int32_t);
}

uint64_t CacheLayout::FixedBytes(int max_sequences, int max_step_tokens) const {
  uint64_t bytes = slot_bytes * std::min(max_sequences, max_step_tokens);
  for (const PoolLayout& pool : pools) {
    if (!IsFixedState(pool)) continue;
    bytes += pool.page_bytes * MostPagesHeld(*this, pool, max_sequences, max_step_tokens);
  }
  return bytes;
}

void CacheLayout::Resize(int64_t tokens, int max_sequences, int max_step_tokens) {
  for (PoolLayout& pool : pools) {
    int64_t pages = tokens / PageTokens(pool);
    if (pool.window > 0) {
      pages = std::min(pages, MostPagesHeld(*this, pool, max_sequences, max_step_tokens));
    }
    pool.pages = static_cast<int>(pages);
  }
}

int LargestCompressionRatio(const model::ModelDescription& model) {
  int largest = 1;
  for (const model::LayerSpec& layer : model.layers) {
    for (const model::StoreSpec& store : layer.Stores(Encoding::kFloat32)) {
      largest = std::max(largest, store.tokens_per_row);
    }
  }
  return largest;
}

CacheLayout LayOutCache(const model::ModelDescription& model, Encoding encoding, int block_tokens) {
  CONCLAVE_CHECK(block_tokens % LargestCompressionRatio(model) == 0);
  CacheLayout layout{.encoding = encoding,
                     .block_tokens = block_tokens,
                     .lookahead = model.cache_lookahead(),
                     .slot_bytes = SlotStorage::BytesPerSlot(model.vocabulary_size)};
  // The first pool must have one page for each block.
  for (const bool is_carried : {false, true}) {
    for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
      for (const model::StoreSpec& store : model.layers[layer].Stores(encoding)) {
        if ((store.run > 0) == is_carried) AddStore(layer, store, layout);
      }
    }
  }
  return layout;
}

}  // namespace conclave::worker
