// Divides slabs of GPU memory among allocations. cudaMalloc rounds a large request up to 2 MiB,
// which would waste a tenth of the memory of 9 MiB experts.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

#include <absl/status/statusor.h>

#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

// Freed memory is reused at once, which is safe because all work is ordered by one stream.
class Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  ~Allocator();

  absl::StatusOr<std::byte*> Allocate(size_t bytes);
  absl::StatusOr<Scratch> AllocateScratch(size_t bytes);
  void Free(std::byte* memory, size_t bytes);

  // Returns wholly unused slabs to the driver. That waits for the GPU, so the stream must be idle.
  void ReleaseEmptySlabs();
  size_t empty_slab_bytes() const { return empty_slab_bytes_; }

 private:
  using Ranges = std::map<std::byte*, size_t>;

  bool AddSlab(size_t bytes);
  bool IsWholeSlab(std::byte* start, size_t bytes) const;
  void AddGap(std::byte* start, size_t bytes);
  void RemoveGap(Ranges::iterator gap);

  Ranges slabs_;
  Ranges gaps_;  // none spans two slabs
  std::set<std::pair<size_t, std::byte*>> gaps_by_size_;
  size_t slab_bytes_ = 0;
  size_t empty_slab_bytes_ = 0;
};

}  // namespace conclave::kernels::cuda
