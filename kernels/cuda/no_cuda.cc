// Linked in place of the CUDA back end by a build that has no toolkit.

#include "base/status.h"
#include "kernels/cuda/cuda_device.h"

namespace conclave::kernels {

absl::StatusOr<int> CountCudaDevices() {
  return Unavailable(
      "this build has no CUDA support; install NCCL and the CUDA 12.9 or 13 toolkit, and build "
      "again in an empty folder");
}

absl::StatusOr<std::unique_ptr<CudaDevice>> MakeCudaDevice(const CudaOptions& /*options*/) {
  return CountCudaDevices().status();
}

}  // namespace conclave::kernels
