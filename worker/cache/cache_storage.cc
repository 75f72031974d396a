#include "worker/cache/cache_storage.h"

#include "base/status.h"

namespace conclave::worker {

absl::StatusOr<CacheStorage> CacheStorage::Allocate(const CacheLayout& layout,
                                                    size_t max_table_entries,
                                                    kernels::Device& device) {
  CacheStorage storage(device, layout.encoding);
  for (const PoolLayout& pool : layout.pools) {
    PageTable& table = storage.page_tables_.emplace_back();
    table.pages_per_block = pool.pages_per_block;
    ASSIGN_OR_RETURN(table.entries,
                     storage.memory_.Take<int32_t>(max_table_entries * pool.pages_per_block));
  }
  for (const StoreLayout& store : layout.stores) {
    const PoolLayout& pool = layout.pools[store.pool];
    ASSIGN_OR_RETURN(std::byte* const pages,
                     storage.memory_.Take<std::byte>(store.page_bytes * pool.pages));
    storage.stores_[{store.layer, store.spec.role}] = {
        .pages = pages,
        .page_table = storage.page_tables_[store.pool].entries,
        .format = store.spec.format,
        .page_rows = layout.PageTokens(pool) / store.spec.tokens_per_row,
        .tokens_per_row = store.spec.tokens_per_row,
        .pages_per_block = pool.pages_per_block};
  }
  return storage;
}

kernels::LatentCache CacheStorage::Find(int layer, const std::string& role) const {
  const auto store = stores_.find({layer, role});
  return store == stores_.end() ? kernels::LatentCache() : store->second;
}

}  // namespace conclave::worker
