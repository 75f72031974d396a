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
  static absl::StatusOr<SideStream> Beside(cudaStream_t main);

  cudaStream_t get() const { return side_.get(); }

  // What is queued here from now on runs after all that the main stream has been given.
  absl::Status Fork() { return Order(main_, get(), forked_.get()); }
  // And the other way round.
  absl::Status Join() { return Order(get(), main_, joined_.get()); }

 private:
  explicit SideStream(cudaStream_t main) : main_(main) {}
  static absl::Status Order(cudaStream_t first, cudaStream_t second, cudaEvent_t event);

  cudaStream_t main_;
  kernels::cuda::Owned<cudaStream_t, cudaStreamDestroy> side_;
  kernels::cuda::Event forked_;
  kernels::cuda::Event joined_;
};

}  // namespace conclave::worker
