// What a multiply by cuBLASLt needs before and after it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/multiply/multiply.h"

namespace conclave::kernels::cuda {

// Rounds to bfloat16, and pads each row with zeros as a weight's is.
void RoundRows(cudaStream_t stream, Rows in, std::byte* out);
// Completes a projection from its products, which have the shape of its output. `gates` may be
// null.
void FinishProducts(cudaStream_t stream, const float* sums, const float* gates, Gating gating,
                    const Projection& projection);

}  // namespace conclave::kernels::cuda
