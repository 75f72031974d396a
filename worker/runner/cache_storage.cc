#include "worker/runner/cache_storage.h"

#include "base/status.h"

namespace conclave::worker {

absl::StatusOr<CacheStorage> CacheStorage::Allocate(const model::ModelDescription& model,
                                                    const CacheLayout& layout,
                                                    size_t max_table_entries,
                                                    kernels::Device& device) {
  CacheStorage storage(device, model.layers.size());
  for (const PoolLayout& pool : layout.pools) {
    PageTable& table = storage.page_tables_.emplace_back();
    table.capacity = max_table_entries * pool.pages_per_block;
    ASSIGN_OR_RETURN(table.entries, storage.memory_.Take<int32_t>(table.capacity));
  }
  for (const StoreLayout& store : layout.stores) {
    const model::AttentionSpec& attention = model.layers[store.layer].attention;
    const PoolLayout& pool = layout.pools[store.pool];
    const int32_t* page_table = storage.page_tables_[store.pool].entries;
    ASSIGN_OR_RETURN(std::byte* const pages,
                     storage.memory_.Take<std::byte>(store.page_bytes * pool.pages));
    if (attention.latent) {
      storage.latent_[store.layer].stores[static_cast<int>(store.kind)] = {
          .pages = pages,
          .page_table = page_table,
          .format = store.format,
          .page_rows = layout.PageTokens(pool) / store.tokens_per_row,
          .tokens_per_row = store.tokens_per_row,
          .pages_per_block = pool.pages_per_block};
    } else {
      storage.grouped_[store.layer] = {.pages = pages,
                                       .page_table = page_table,
                                       .encoding = layout.encoding,
                                       .page_tokens = layout.block_tokens,
                                       .kv_heads = attention.kv_heads,
                                       .head_size = attention.head_size};
    }
  }
  return storage;
}

void CacheStorage::SetPageTables(const std::vector<std::vector<int32_t>>& tables) {
  for (size_t pool = 0; pool < page_tables_.size(); ++pool) {
    CONCLAVE_CHECK(tables[pool].size() <= page_tables_[pool].capacity);
    kernels::Upload(*device_, tables[pool], page_tables_[pool].entries);
  }
}

}  // namespace conclave::worker
