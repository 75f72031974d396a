#pragma once

#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

// One for each instruction set that is both compiled and supported.
std::vector<DeviceFactory> CpuDevices(Activations activations);

}  // namespace conclave::kernels
