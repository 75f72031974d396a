// The device memory behind the KV cache's pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/device.h"
#include "kernels/latent_operations.h"
#include "worker/cache/cache_layout.h"

namespace conclave::worker {

class CacheStorage {
 public:
  // The running sequences may have `max_table_entries` blocks in all.
  static absl::StatusOr<CacheStorage> Allocate(const CacheLayout& layout, size_t max_table_entries,
                                               kernels::Device& device);
  // Has no pages.
  static CacheStorage ForDryRun() { return {kernels::DryDevice(), Encoding::kFloat32}; }

  // The slots' tables, end to end.
  struct PageTable {
    int32_t* entries = nullptr;
    int pages_per_block = 1;
  };
  // One for each pool.
  const std::vector<PageTable>& page_tables() const { return page_tables_; }

  Encoding encoding() const { return encoding_; }
  // The store that the layer declared under `role`. It has no pages if there is none.
  kernels::LatentCache Find(int layer, const std::string& role) const;

 private:
  CacheStorage(kernels::Device& device, Encoding encoding)
      : encoding_(encoding), memory_(device, kernels::Device::Usage::kGrowing) {}

  Encoding encoding_;
  kernels::Arena memory_;
  std::vector<PageTable> page_tables_;
  std::map<std::pair<int, std::string>, kernels::LatentCache> stores_;
};

}  // namespace conclave::worker
