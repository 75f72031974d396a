// Copies between the host and the GPU. They pass through pinned memory, since a copy from or to any
// other would make the host wait for the stream.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>

#include "kernels/cuda/runtime/stream.h"

namespace conclave::kernels::cuda {

class Transfers {
 public:
  static absl::StatusOr<std::unique_ptr<Transfers>> Create(Stream& stream);

  // Returns as soon as `from` is in the ring, so the caller reads its next weight from disk while
  // this one crosses the bus. It waits only when the whole ring is in flight.
  void Upload(std::span<const std::byte> from, std::byte* to);
  // Likewise, with zeros after each `row_bytes` up to `padded_row_bytes`.
  void UploadPadded(std::span<const std::byte> from, size_t row_bytes, size_t padded_row_bytes,
                    std::byte* to);

  void Download(const std::byte* from, std::span<std::byte> to);
  // Waits for the stream and hands the downloads over. If the wait fails they are forgotten, so
  // that their destinations may be freed.
  void Finish();

  // As in Device. FinishUpTo is Finish for what was queued before the fence.
  uint64_t PlaceFence();
  void FinishUpTo(uint64_t fence);

 private:
  static constexpr size_t kSlotBytes = 4 << 20;
  static constexpr size_t kSlots = 8;
  static constexpr size_t kDownloadBytes = 4 << 20;
  // An older fence shares its event with a newer one, and so may wait for longer than it must.
  static constexpr size_t kFenceEvents = 4;

  struct PendingDownload {
    std::span<std::byte> to;
    uint64_t fence = 0;  // the first that follows it
  };

  explicit Transfers(Stream& stream) : stream_(stream) {}

  // Uploads `bytes` that `fill(offset, part)` writes, part by part.
  void UploadParts(size_t bytes, std::byte* to,
                   absl::FunctionRef<void(size_t, std::span<std::byte>)> fill);
  void MoveToNextSlot();
  // Hands over the downloads before `fence`, or, unless they `have_arrived`, forgets all.
  void HandOver(uint64_t fence, bool have_arrived);
  std::byte* DownloadAt(uint64_t offset) const {
    return pinned_.get() + kSlots * kSlotBytes + offset % kDownloadBytes;
  }
  cudaEvent_t EventOf(uint64_t fence) const { return fence_reached_[fence % kFenceEvents].get(); }

  Stream& stream_;
  Owned<std::byte*, cudaFreeHost> pinned_;  // the ring's slots, then the downloads
  std::array<Event, kSlots> slot_copied_;
  size_t slot_ = 0;
  size_t slot_used_ = 0;
  std::array<Event, kFenceEvents> fence_reached_;
  uint64_t next_fence_ = 0;
  // They fill a ring of their own, from the first offset to the second, which only grow.
  std::deque<PendingDownload> downloads_;
  uint64_t downloads_begin_ = 0;
  uint64_t downloads_end_ = 0;
};

}  // namespace conclave::kernels::cuda
