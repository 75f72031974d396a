#include "kernels/cuda/runtime/allocator.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/status.h"
#include "kernels/device.h"

namespace conclave::kernels::cuda {
namespace {

constexpr size_t kGranule = 2 << 20;
// Slabs grow with the memory in use up to this size, so a small model takes little.
constexpr size_t kLargestSharedSlab = 256 << 20;
// Beyond any address space, yet safe to round up.
constexpr size_t kLargestAllocation = size_t{1} << 60;

size_t PieceBytes(size_t bytes) { return RoundUp(std::max<size_t>(bytes, 1), kDeviceAlignment); }

absl::Status OutOfMemory(size_t bytes) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  const cudaError_t error = cudaMemGetInfo(&free_bytes, &total_bytes);
  cudaGetLastError();
  return ResourceExhausted(
      "cannot allocate {} bytes ({} MiB) of GPU memory: {}", bytes, bytes >> 20,
      error == cudaSuccess
          ? fmt::format("{} of {} MiB are free", free_bytes >> 20, total_bytes >> 20)
          : cudaGetErrorString(error));
}

}  // namespace

Allocator::~Allocator() {
  for (const auto& [start, bytes] : slabs_) cudaFree(start);
}

absl::StatusOr<std::byte*> Allocator::Allocate(size_t bytes) {
  if (bytes > kLargestAllocation) return OutOfMemory(bytes);
  const size_t size = PieceBytes(bytes);
  const auto best_fit = [&] { return gaps_by_size_.lower_bound({size, nullptr}); };
  if (best_fit() == gaps_by_size_.end()) {
    // Requests come in runs of one size, so a slab that holds a whole number of them ends full.
    const size_t target = std::clamp(slab_bytes_ / 8, kGranule, kLargestSharedSlab);
    const size_t count = target / size;
    if (!(count > 1 && AddSlab(count * size)) && !AddSlab(size)) return OutOfMemory(bytes);
  }
  const auto [gap_bytes, start] = *best_fit();
  RemoveGap(gaps_.find(start));
  if (gap_bytes > size) AddGap(start + size, gap_bytes - size);
  return start;
}

absl::StatusOr<Scratch> Allocator::AllocateScratch(size_t bytes) {
  ASSIGN_OR_RETURN(std::byte * data, Allocate(bytes));
  return Scratch{data, bytes};
}

void Allocator::Free(std::byte* memory, size_t bytes) {
  std::byte* start = memory;
  std::byte* end = memory + PieceBytes(bytes);
  if (const auto after = gaps_.find(end); after != gaps_.end() && !slabs_.contains(end)) {
    end += after->second;
    RemoveGap(after);
  }
  if (auto before = gaps_.lower_bound(start); before != gaps_.begin() && !slabs_.contains(start)) {
    --before;
    if (before->first + before->second == start) {
      start = before->first;
      RemoveGap(before);
    }
  }
  AddGap(start, end - start);
}

void Allocator::ReleaseEmptySlabs() {
  for (auto slab = slabs_.begin(); empty_slab_bytes_ > 0;) {
    const auto gap = gaps_.find(slab->first);
    if (gap == gaps_.end() || gap->second != slab->second) {
      ++slab;
      continue;
    }
    RemoveGap(gap);
    cudaFree(slab->first);
    slab_bytes_ -= slab->second;
    slab = slabs_.erase(slab);
  }
}

bool Allocator::AddSlab(size_t bytes) {
  bytes = RoundUp(bytes, kGranule);
  void* slab = nullptr;
  if (cudaMalloc(&slab, bytes) != cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  slabs_.emplace(static_cast<std::byte*>(slab), bytes);
  slab_bytes_ += bytes;
  AddGap(static_cast<std::byte*>(slab), bytes);
  return true;
}

bool Allocator::IsWholeSlab(std::byte* start, size_t bytes) const {
  const auto slab = slabs_.find(start);
  return slab != slabs_.end() && slab->second == bytes;
}

void Allocator::AddGap(std::byte* start, size_t bytes) {
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
  if (IsWholeSlab(start, bytes)) empty_slab_bytes_ += bytes;
}

void Allocator::RemoveGap(Ranges::iterator gap) {
  const auto [start, bytes] = *gap;
  if (IsWholeSlab(start, bytes)) empty_slab_bytes_ -= bytes;
  gaps_by_size_.erase({bytes, start});
  gaps_.erase(gap);
}

}  // namespace conclave::kernels::cuda
