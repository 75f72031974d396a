// Takes the place of cuda_backend.cc in a build without the CUDA toolkit.

#include "kernels/cuda/cuda_device.h"
#include "worker/backend/backend.h"

namespace conclave::worker {

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(
    const LocalRank& /*local*/, const control::EngineSettings& /*settings*/,
    const checkpoint::Checkpoint& /*checkpoint*/, kernels::DeviceWatch& /*watch*/) {
  return kernels::CountCudaDevices().status();
}

void TryLibraryIfAsked(int /*argc*/, char** /*argv*/) {}

}  // namespace conclave::worker
