// A word of host memory that the card changes as it works through a step.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace conclave::kernels::cuda {

struct ProgressMark {
  volatile uint32_t* word = nullptr;  // in pinned host memory
  uint32_t value = 0;
};

void SetProgressMark(cudaStream_t stream, ProgressMark mark);

}  // namespace conclave::kernels::cuda
