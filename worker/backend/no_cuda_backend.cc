// Takes the place of cuda_backend.cc in a build without the CUDA toolkit.

#include "kernels/cuda/cuda_device.h"
#include "worker/backend/backend.h"

namespace conclave {

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(
    const LocalRank& /*local*/, const control::EngineSettings& /*settings*/,
    DeviceWatch& /*watch*/) {
  return CountCudaDevices().status();
}

}  // namespace conclave
