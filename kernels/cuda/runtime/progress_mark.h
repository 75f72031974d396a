// A word of host memory that the card changes as it works through a step.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace conclave::kernels::cuda {

// `mark` is pinned host memory.
void SetProgressMark(cudaStream_t stream, uint32_t* mark, uint32_t value);

}  // namespace conclave::kernels::cuda
