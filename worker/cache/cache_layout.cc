#include "worker/cache/cache_layout.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/cache_rows.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

// A token's compressor state is many times the size of what remains of it, so its pages are small.
// Smaller ones would lengthen the page tables that every step uploads.
constexpr int kStatePageTokens = 16;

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
  // In a long step, a sequence holds both the state that it began with and the one that it ends in.
  const int64_t per_sequence =
      DivideRoundingUp(pool.window + kMaxUncommittedTokens, page_tokens) + 1 + for_snapshot;
  return per_sequence * (max_sequences + 1);
}

void AddStore(StoreLayout store, size_t row_bytes, const PoolLayout& retention,
              CacheLayout& layout) {
  auto pool = std::ranges::find_if(layout.pools, [&](const PoolLayout& candidate) {
    return candidate.window == retention.window && candidate.run == retention.run;
  });
  if (pool == layout.pools.end()) pool = layout.pools.insert(pool, retention);
  store.pool = static_cast<int>(pool - layout.pools.begin());
  store.page_bytes = row_bytes * (layout.PageTokens(*pool) / store.tokens_per_row);
  pool->page_bytes += store.page_bytes;
  layout.stores.push_back(store);
}

void AddCompressor(int layer, const CompressorStores& stores, const model::CompressionSpec& spec,
                   LatentRowFormat entry, CacheLayout& layout) {
  AddStore({layer, stores.entries, entry, spec.ratio}, entry.bytes(), {}, layout);
  const LatentRowFormat state = {Encoding::kFloat32, entry.width * spec.runs_per_entry()};
  const PoolLayout retention = {.window = spec.ratio * spec.runs_per_entry(),
                                .run = spec.ratio,
                                .pages_per_block = layout.block_tokens / kStatePageTokens};
  for (const Store kind : {stores.values, stores.gates}) {
    AddStore({layer, kind, state}, state.bytes(), retention, layout);
  }
}

void AddLayer(int layer, const model::AttentionSpec& spec, CacheLayout& layout) {
  const PoolLayout retention = {.window = spec.window};
  if (!spec.latent) {
    return AddStore({layer}, GroupedRowBytes(layout.encoding, spec.kv_heads, spec.head_size),
                    retention, layout);
  }
  const LatentRowFormat row = {layout.encoding, spec.head_size, spec.latent->rotary_size};
  AddStore({layer, Store::kRecent, row}, row.bytes(), retention, layout);
  const model::CompressionSpec* compression = spec.compression();
  if (compression == nullptr || compression->ratio == 0) return;
  AddCompressor(layer, kEntryStores, *compression, row, layout);
  if (const model::IndexerSpec& indexer = compression->indexer; indexer.heads > 0) {
    // These keys only rank the entries, so their rotary channels need not stay wide.
    AddCompressor(layer, kIndexStores, *compression, {layout.encoding, indexer.head_size}, layout);
  }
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
  uint64_t bytes = 0;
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
    if (const model::CompressionSpec* spec = layer.attention.compression()) {
      largest = std::max(largest, spec->ratio);
    }
  }
  return largest;
}

CacheLayout LayOutCache(const model::ModelDescription& model, Encoding encoding, int block_tokens) {
  CONCLAVE_CHECK(block_tokens % LargestCompressionRatio(model) == 0);
  CacheLayout layout{.encoding = encoding,
                     .block_tokens = block_tokens,
                     .lookahead = model.has_prediction_block() ? 1 : 0};
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    AddLayer(layer, model.layers[layer].attention, layout);
  }
  return layout;
}

}  // namespace conclave::worker
