#include "kernels/cuda/runtime/transfers.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/status.h"
#include "kernels/device.h"

namespace conclave::kernels::cuda {
namespace {

size_t Aligned(size_t bytes) { return RoundUp(bytes, kDeviceAlignment); }

}  // namespace

absl::StatusOr<std::unique_ptr<Transfers>> Transfers::Create(Stream& stream) {
  std::unique_ptr<Transfers> transfers(new Transfers(stream));
  void* pinned = nullptr;
  constexpr size_t kBytes = kSlots * kSlotBytes + kDownloadBytes;
  RETURN_IF_ERROR(ToStatus(cudaMallocHost(&pinned, kBytes),
                           fmt::format("cannot pin {} MiB of host memory", kBytes >> 20)));
  transfers->pinned_.reset(static_cast<std::byte*>(pinned));
  for (Event& event : transfers->slot_copied_) {
    ASSIGN_OR_RETURN(event, CreateEvent());
  }
  for (Event& event : transfers->fence_reached_) {
    ASSIGN_OR_RETURN(event, CreateEvent());
  }
  return transfers;
}

void Transfers::Upload(std::span<const std::byte> from, std::byte* to) {
  UploadParts(from.size(), to, [&](size_t offset, std::span<std::byte> part) {
    std::copy_n(from.data() + offset, part.size(), part.data());
  });
}

void Transfers::UploadPadded(std::span<const std::byte> from, size_t row_bytes,
                             size_t padded_row_bytes, std::byte* to) {
  if (row_bytes == padded_row_bytes) return Upload(from, to);
  const size_t bytes = from.size() / row_bytes * padded_row_bytes;
  UploadParts(bytes, to, [&](size_t offset, std::span<std::byte> part) {
    std::ranges::fill(part, std::byte{0});
    for (size_t done = 0; done < part.size();) {
      const size_t row = (offset + done) / padded_row_bytes;
      const size_t column = (offset + done) % padded_row_bytes;
      if (column < row_bytes) {
        std::copy_n(&from[row * row_bytes + column],
                    std::min(row_bytes - column, part.size() - done), &part[done]);
      }
      done += padded_row_bytes - column;
    }
  });
}

void Transfers::UploadParts(size_t bytes, std::byte* to,
                            absl::FunctionRef<void(size_t, std::span<std::byte>)> fill) {
  for (size_t offset = 0; offset < bytes && stream_.AllowsHostAccess("Upload");) {
    if (slot_used_ == kSlotBytes) {
      MoveToNextSlot();
      continue;
    }
    const std::span part(pinned_.get() + slot_ * kSlotBytes + slot_used_,
                         std::min(bytes - offset, kSlotBytes - slot_used_));
    fill(offset, part);
    stream_.Queue("Upload", [&] {
      cudaMemcpyAsync(to + offset, part.data(), part.size(), cudaMemcpyHostToDevice, stream_.get());
    });
    slot_used_ += Aligned(part.size());
    offset += part.size();
  }
}

void Transfers::MoveToNextSlot() {
  const size_t next = (slot_ + 1) % kSlots;
  stream_.Queue("Upload", [&] { cudaEventRecord(slot_copied_[slot_].get(), stream_.get()); });
  // An event that was never recorded counts as complete.
  if (!stream_.WaitFor(slot_copied_[next].get())) return;
  slot_ = next;
  slot_used_ = 0;
}

void Transfers::Download(const std::byte* from, std::span<std::byte> to) {
  while (!to.empty() && stream_.AllowsHostAccess("Download")) {
    const size_t room = std::min(kDownloadBytes - (downloads_end_ - downloads_begin_),
                                 kDownloadBytes - downloads_end_ % kDownloadBytes);
    if (room == 0) {
      Finish();
      continue;
    }
    const size_t bytes = std::min(to.size(), room);
    stream_.Queue("Download", [&] {
      cudaMemcpyAsync(DownloadAt(downloads_end_), from, bytes, cudaMemcpyDeviceToHost,
                      stream_.get());
    });
    downloads_.push_back({to.first(bytes), next_fence_});
    downloads_end_ += Aligned(bytes);
    from += bytes;
    to = to.subspan(bytes);
  }
}

void Transfers::Finish() {
  const bool is_idle = stream_.WaitUntilIdle();
  HandOver(next_fence_, is_idle);
  if (is_idle) slot_used_ = 0;
}

uint64_t Transfers::PlaceFence() {
  if (stream_.AllowsHostAccess("PlaceFence")) {
    stream_.Queue("PlaceFence", [&] { cudaEventRecord(EventOf(next_fence_), stream_.get()); });
  }
  return next_fence_++;
}

void Transfers::FinishUpTo(uint64_t fence) {
  HandOver(fence, stream_.AllowsHostAccess("Await") && stream_.WaitFor(EventOf(fence)));
}

void Transfers::HandOver(uint64_t fence, bool have_arrived) {
  if (!have_arrived) downloads_.clear();
  for (; !downloads_.empty() && downloads_.front().fence <= fence; downloads_.pop_front()) {
    const std::span<std::byte> to = downloads_.front().to;
    std::copy_n(DownloadAt(downloads_begin_), to.size(), to.data());
    downloads_begin_ += Aligned(to.size());
  }
  if (downloads_.empty()) downloads_begin_ = downloads_end_ = 0;
}

}  // namespace conclave::kernels::cuda
