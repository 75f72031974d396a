// Keeps the sequences' slots. The contracts are in kernels/sampling_operations.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/slot_operands.h"

namespace conclave::kernels::cuda {

void BeginPass(cudaStream_t stream, const PlannedStep& step, int pass, const int32_t* drawn,
               const PassInputs& inputs);
void EndPass(cudaStream_t stream, const PlannedStep& step, int pass, const int32_t* drawn,
             const PassInputs& inputs);
void ZeroWords(cudaStream_t stream, void* words, int count);
void PatchWords(cudaStream_t stream, const WordPatch* patches, int count, PatchRule rule,
                void* words);

}  // namespace conclave::kernels::cuda
