// Device::CopyBytes. One launch stands for thousands of cudaMemcpyAsync, each of which would cost
// the host microseconds.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device.h"

namespace conclave::kernels::cuda {

void CopyBytes(cudaStream_t stream, const ByteCopy* copies, int count);

}  // namespace conclave::kernels::cuda
