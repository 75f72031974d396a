// What a multiply by cuBLASLt needs before and after it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/multiply/multiply.h"

namespace conclave::kernels::cuda {

// Rounds to bfloat16, and pads each row with zeros as a weight's is.
void RoundRows(cudaStream_t stream, Rows in, std::byte* out);
// Applies the projection as if its weight were zero.
void ApplyBias(cudaStream_t stream, const Projection& projection);
// out *= activation(gates), where `gates` has the shape of `out`.
void ApplyGates(cudaStream_t stream, Gating gating, const float* gates, Rows out);

}  // namespace conclave::kernels::cuda
