#include "worker/tiers/trays.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

// See Device::CopyBytes. A GPU copies fastest what is aligned so.
constexpr size_t kLargestPiece = 64 << 10;
constexpr size_t kPieceAlignment = 16;

}  // namespace

PageMap::PageMap(std::vector<std::vector<Store>> stores_by_pool) {
  for (const std::vector<Store>& stores : stores_by_pool) {
    Pool& pool = pools_.emplace_back();
    for (const auto& [pages, page_bytes] : stores) {
      for (size_t done = 0; done < page_bytes; done += kLargestPiece) {
        pool.pieces.push_back({.in_first_page = pages + done,
                               .stride = page_bytes,
                               .offset = pool.page_bytes + done,
                               .bytes = std::min(kLargestPiece, page_bytes - done)});
      }
      pool.page_bytes += RoundUp(page_bytes, kPieceAlignment);
    }
  }
}

PageMap PageMap::Of(const CacheLayout& layout, const CacheStorage& storage) {
  std::vector<std::vector<Store>> stores(layout.pools.size());
  for (const StoreLayout& store : layout.stores) {
    stores[store.pool].push_back(
        {storage.Find(store.layer, store.spec.role).pages, store.page_bytes});
  }
  return PageMap(std::move(stores));
}

size_t PageMap::BytesInTray(int pool) const {
  return page_bytes(pool) + CopiesOfAPage(pool) * sizeof(kernels::ByteCopy);
}

void PageMap::ListCopies(int pool, int32_t page, std::byte* joined,
                         kernels::ByteCopy* copies) const {
  for (const Piece& piece : pools_[pool].pieces) {
    *copies++ = {piece.in_first_page + page * piece.stride, joined + piece.offset, piece.bytes};
  }
}

absl::StatusOr<Tray> Tray::Create(size_t bytes, const PageMap& map, kernels::Device& device) {
  Tray tray(map, device);
  tray.bytes_ = RoundUp(bytes, kPieceAlignment);
  void* start =
      mmap(nullptr, tray.bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot allocate host memory");
  tray.host_ = {static_cast<std::byte*>(start),
                [length = tray.bytes_](std::byte* memory) { munmap(memory, length); }};
  ASSIGN_OR_RETURN(tray.on_device_, device.ShareHostMemory({tray.host_.get(), tray.bytes_}));
  return tray;
}

std::optional<std::span<std::byte>> Tray::Add(int pool) {
  if (taken_bytes_ + map_->BytesInTray(pool) > bytes_) return std::nullopt;
  taken_bytes_ += map_->BytesInTray(pool);
  page_bytes_ += map_->page_bytes(pool);
  return std::span(host_.get() + bytes_ - page_bytes_, map_->page_bytes(pool));
}

void Tray::Pair(std::span<std::byte> room, int pool, int32_t page, Way way) {
  const std::span copies(reinterpret_cast<kernels::ByteCopy*>(host_.get()) + copies_,
                         map_->CopiesOfAPage(pool));
  copies_ += static_cast<int>(copies.size());
  map_->ListCopies(pool, page, on_device_.get() + (room.data() - host_.get()), copies.data());
  if (way == Way::kToHost) return;
  for (kernels::ByteCopy& copy : copies) {
    copy = {copy.to, const_cast<std::byte*>(copy.from), copy.bytes};
  }
}

void Tray::QueueCopies() {
  device_->CopyBytes(reinterpret_cast<const kernels::ByteCopy*>(on_device_.get()), copies_);
}

void Tray::Clear() {
  taken_bytes_ = 0;
  page_bytes_ = 0;
  copies_ = 0;
}

}  // namespace conclave::worker
