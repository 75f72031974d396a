// Draws and scores tokens, from rows of up to 2^23 logits. The contracts are in
// kernels/sampling_operations.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels::cuda {

void Sample(cudaStream_t stream, Scratch scratch, Rows logits, const SamplingRow* rows,
            const int32_t* assumed, int32_t* tokens);
void Score(cudaStream_t stream, Scratch scratch, Rows logits, const int32_t* tokens, int top,
           TokenScore* out);

}  // namespace conclave::kernels::cuda
