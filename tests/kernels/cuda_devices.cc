#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

std::vector<DeviceFactory> DevicesUnderTest() {
  std::vector<DeviceFactory> factories;
  for (const bool deterministic : {true, false}) {
    factories.push_back({.name = deterministic ? "CudaDeterministic" : "Cuda",
                         .make =
                             [=](int /*threads*/) {
                               return MakeCudaDevice({.deterministic = deterministic,
                                                      .libraries = {Library::kDense}})
                                   .value();
                             },
                         .uses_tensor_cores = true,
                         .batch_invariant = deterministic,
                         .absence = std::string(Message(CountCudaDevices().status()))});
  }
  return factories;
}

}  // namespace conclave::kernels
