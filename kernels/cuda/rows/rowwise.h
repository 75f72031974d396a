// The operations that make one pass over each row. Their contracts are in device.h and
// latent_operations.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/latent_operations.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct NormJob {
  Rows in;
  Norm norm;
  Rows out;
  bool accumulates = false;
};

void CopyRuns(cudaStream_t stream, Runs from, RunCounts counts, Runs to);
void GatherRows(cudaStream_t stream, Rows in, const int32_t* indices, Rows out);
void RmsNorm(cudaStream_t stream, const NormJob& job);
void RotaryFactors(cudaStream_t stream, const int32_t* positions, const float* inverse_frequencies,
                   float scale, Rows out);
void NormAndRotate(cudaStream_t stream, Rows heads, int head_size, Norm norm, Rows factors,
                   RotaryPairing pairing);
void NormAndRotateTail(cudaStream_t stream, Rows heads, TailRotation rotation, Rows factors);

}  // namespace conclave::kernels::cuda
