// The emulated GPUs, and the runtime's state for each host thread.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace conclave::kernels::cuda_host {

int CurrentDevice();
size_t DeviceMemoryBytes();
bool IsHopper();

// Keeps `error` for cudaGetLastError, and returns it.
cudaError_t Fail(cudaError_t error);

}  // namespace conclave::kernels::cuda_host
