// Takes rows to their experts and back. The operations' contracts are in device.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/rows/rowwise.h"
#include "kernels/cuda/runtime/progress_mark.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct RouteJob {
  Rows logits;
  RoutingRule rule;
  const float* bias = nullptr;
  Routing out;
};

struct GroupJob {
  const int32_t* experts = nullptr;
  int rows = 0;
  int per_row = 0;
  ExpertGroups out;

  constexpr int assignments() const { return rows * per_row; }
};

struct CombineJob {
  Rows outputs;
  const int32_t* slots = nullptr;
  Routing routing;
  float scale = 1;
  Rows out;
  // The same kernel does these two, if they are set.
  NormJob then;  // of `out`
  ProgressMark mark;
};

void Route(cudaStream_t stream, const RouteJob& job);
void GroupByExpert(cudaStream_t stream, const GroupJob& job);
void CombineExperts(cudaStream_t stream, const CombineJob& job);

}  // namespace conclave::kernels::cuda
