// The launches behind RecurrentOperations, whose header has their contracts.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/recurrent_operations.h"

namespace conclave::kernels::cuda {

// A state's column lies in the registers of four lanes.
inline constexpr int kMaxDeltaKeySize = 128;

void Convolve(cudaStream_t stream, Rows in, SequenceBatch batch, const Convolution& convolution,
              Rows out);
void RunDeltaRule(cudaStream_t stream, const DeltaRule& rule, SequenceBatch batch, Rows out);
void LookUpNgrams(cudaStream_t stream, const NgramLookup& lookup, SequenceBatch batch, Rows out);

}  // namespace conclave::kernels::cuda
