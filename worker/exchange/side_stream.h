// A second CUDA stream, for work that runs beside the device's own.
#pragma once

#include <memory>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/runtime/stream.h"

namespace conclave::worker {

// Between Fork and Join it is part of any graph that the main stream is capturing. The host never
// waits for it, but only for the main stream after a Join. Its kernels go first, so a multiply that
// fills the card does not hold up a transfer.
class SideStream {
 public:
  static absl::StatusOr<SideStream> Create();

  cudaStream_t get() const { return side_.get(); }

  // What is queued here from now on runs after all that the main stream has been given.
  absl::Status Fork(cudaStream_t main) { return Order(main, get(), forked_.get()); }
  // And the other way round.
  absl::Status Join(cudaStream_t main) { return Order(get(), main, joined_.get()); }

 private:
  SideStream() = default;
  static absl::Status Order(cudaStream_t first, cudaStream_t second, cudaEvent_t event);

  kernels::cuda::Owned<cudaStream_t, cudaStreamDestroy> side_;
  kernels::cuda::Event forked_;
  kernels::cuda::Event joined_;
};

}  // namespace conclave::worker
