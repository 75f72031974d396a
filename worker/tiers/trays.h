// The host memory through which pages pass between the device and the tiers. A GPU copies to and
// from it by itself, so only this little is pinned, and not the tiers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/device.h"
#include "worker/cache/cache_layout.h"
#include "worker/cache/cache_storage.h"

namespace conclave::worker {

// On the device a page is a piece of each of its pool's stores. In a tray and in a tier, those
// pieces lie end to end.
class PageMap {
 public:
  struct Store {
    std::byte* pages = nullptr;
    size_t page_bytes = 0;
  };

  explicit PageMap(std::vector<std::vector<Store>> stores_by_pool);
  static PageMap Of(const CacheLayout& layout, const CacheStorage& storage);

  int pool_count() const { return static_cast<int>(pools_.size()); }
  size_t page_bytes(int pool) const { return pools_[pool].page_bytes; }
  // With its copies' entries in the tray's list.
  size_t BytesInTray(int pool) const;
  size_t CopiesOfAPage(int pool) const { return pools_[pool].pieces.size(); }
  // Writes that many copies, from the device's page to `joined`.
  void ListCopies(int pool, int32_t page, std::byte* joined, kernels::ByteCopy* copies) const;

 private:
  struct Piece {
    std::byte* in_first_page = nullptr;
    size_t stride = 0;
    size_t offset = 0;  // among the joined pieces
    size_t bytes = 0;
  };
  struct Pool {
    std::vector<Piece> pieces;
    size_t page_bytes = 0;
  };

  std::vector<Pool> pools_;
};

// Pages of any pools, and the list of copies that moves them in one operation. The list grows from
// the tray's start, and the pages from its end.
class Tray {
 public:
  enum class Way : bool { kToHost, kToDevice };

  // `map` and `device` must outlive the tray.
  static absl::StatusOr<Tray> Create(size_t bytes, const PageMap& map, kernels::Device& device);

  // Room for a page of the pool, unless the tray is full.
  std::optional<std::span<std::byte>> Add(int pool);
  // Lists the copies between what Add gave and the device's page.
  void Pair(std::span<std::byte> room, int pool, int32_t page, Way way);
  // Queues those that are listed.
  void QueueCopies();
  void Clear();

 private:
  Tray(const PageMap& map, kernels::Device& device) : map_(&map), device_(&device) {}

  const PageMap* map_;
  kernels::Device* device_;
  // The device must let go first.
  kernels::DeviceMemory host_;
  kernels::DeviceMemory on_device_;
  size_t bytes_ = 0;
  size_t taken_bytes_ = 0;  // at both ends
  size_t page_bytes_ = 0;
  int copies_ = 0;
};

}  // namespace conclave::worker
