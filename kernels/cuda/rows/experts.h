// Takes rows to their experts and back. The operations' contracts are in device.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/operands.h"

namespace conclave::kernels::cuda {

void Route(cudaStream_t stream, Rows logits, RoutingRule rule, const float* bias, Routing out);
void GroupByExpert(cudaStream_t stream, const int32_t* experts, int rows, int per_row,
                   ExpertGroups out);
void CombineExperts(cudaStream_t stream, Rows outputs, const int32_t* slots, Routing routing,
                    float scale, Rows out);

}  // namespace conclave::kernels::cuda
