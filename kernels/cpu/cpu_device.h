#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device.h"

namespace conclave::kernels {

enum class Activations : uint8_t {
  kExact,
  // Beside 4-bit weights they are rounded to 8-bit integers, with a scale for every 32.
  kRounded,
};

// A device that runs each operation at once, on the caller and `threads - 1` helper threads, with
// the best instruction set that the processor has. Its memory is host memory.
std::unique_ptr<Device> MakeCpuDevice(int threads, Activations activations = Activations::kExact);

}  // namespace conclave::kernels
