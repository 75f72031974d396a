// The device memory behind the cache's pages.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/device.h"
#include "kernels/latent_operations.h"
#include "model/model_description.h"
#include "worker/cache/cache_layout.h"

namespace conclave::worker {

// One layer's stores. Those that it does not have are without pages.
struct LatentCaches {
  std::array<kernels::LatentCache, kStoreKinds> stores;

  const kernels::LatentCache& operator[](Store kind) const {
    return stores[static_cast<int>(kind)];
  }
};

class CacheStorage {
 public:
  // A step's sequences may have `max_table_entries` blocks in all.
  static absl::StatusOr<CacheStorage> Allocate(const model::ModelDescription& model,
                                               const CacheLayout& layout, size_t max_table_entries,
                                               kernels::Device& device);

  // Takes a step's tables, one for each pool.
  void SetPageTables(const std::vector<std::vector<int32_t>>& tables);

  // A layer has one or the other.
  const kernels::PagedCache& grouped(int layer) const { return grouped_[layer]; }
  const LatentCaches& latent(int layer) const { return latent_[layer]; }

 private:
  CacheStorage(kernels::Device& device, size_t layers)
      : device_(&device),
        memory_(device, kernels::Device::Usage::kGrowing),
        grouped_(layers),
        latent_(layers) {}

  struct PageTable {
    int32_t* entries = nullptr;
    size_t capacity = 0;
  };

  kernels::Device* device_;
  kernels::Arena memory_;
  std::vector<PageTable> page_tables_;
  std::vector<kernels::PagedCache> grouped_;
  std::vector<LatentCaches> latent_;
};

}  // namespace conclave::worker
