#include "worker/exchange/side_stream.h"

#include "base/status.h"

namespace conclave::worker {

absl::StatusOr<SideStream> SideStream::Create() {
  SideStream side;
  cudaStream_t stream = nullptr;
  // The runtime clamps it to the highest that the card has.
  constexpr int kUrgent = -100;
  RETURN_IF_ERROR(
      kernels::cuda::ToStatus(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, kUrgent),
                              "cannot create a CUDA stream"));
  side.side_.reset(stream);
  ASSIGN_OR_RETURN(side.forked_, kernels::cuda::CreateEvent());
  ASSIGN_OR_RETURN(side.joined_, kernels::cuda::CreateEvent());
  return side;
}

absl::Status SideStream::Order(cudaStream_t first, cudaStream_t second, cudaEvent_t event) {
  RETURN_IF_ERROR(
      kernels::cuda::ToStatus(cudaEventRecord(event, first), "cannot record a CUDA event"));
  return kernels::cuda::ToStatus(cudaStreamWaitEvent(second, event, 0),
                                 "cannot wait for a CUDA event");
}

}  // namespace conclave::worker
