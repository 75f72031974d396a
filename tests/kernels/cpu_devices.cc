#include "tests/kernels/cpu_devices.h"

#include <hwy/targets.h>

namespace conclave::kernels {

std::vector<DeviceFactory> CpuDevices(Activations activations) {
  std::vector<DeviceFactory> factories;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    factories.push_back({hwy::TargetName(target), [=](int threads) {
                           hwy::SetSupportedTargetsForTest(target);
                           return MakeCpuDevice(threads, activations);
                         }});
  }
  return factories;
}

std::vector<DeviceFactory> DevicesUnderTest() { return CpuDevices(Activations::kExact); }

}  // namespace conclave::kernels
