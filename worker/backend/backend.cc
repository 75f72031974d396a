#include "worker/backend/backend.h"

#include "base/status.h"
#include "kernels/cuda/cuda_device.h"
#include "worker/backend/nvidia_driver.h"
#include "worker/exchange/nccl_environment.h"

namespace conclave::worker {

absl::StatusOr<std::string> ResolveDevice(const std::string& requested) {
  if (requested == "cpu") return requested;
  const absl::Status obstacle = kernels::CountCudaDevices().status();
  if (obstacle.ok()) return "cuda";
  const std::optional<std::string> absence = WhyNoGpu();
  if (requested == "cuda") {
    return Unavailable("--device cuda: {}", absence.value_or(std::string(Message(obstacle))));
  }
  if (!absence) {
    return Unavailable("this machine's GPU cannot be used: {}. --device cpu serves without it",
                       Message(obstacle));
  }
  return "cpu";
}

void PrepareForCuda(const LocalRank& local) {
  PrepareNcclEnvironment(/*shares_card=*/local.count >
                         kernels::CountCudaDevices().value_or(local.count));
}

}  // namespace conclave::worker
