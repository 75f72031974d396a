// Makes the schedule of FlashInfer's MLA on the device. The library's own planner runs on the host,
// which knows no context's length in a graph, or while drafts await their verdict.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// A cluster must hold all the heads of a row.
struct MlaPlanJob {
  SequenceBatch batch;
  int rows = 0;       // padding included, whose outputs become zeros
  int row_limit = 0;  // sequences with so many rows get no piece
  int heads = 0;
  int pages_per_block = 1;
  MlaSchedule schedule;

  constexpr int most_pieces() const { return rows + schedule.clusters; }
  constexpr int most_partials() const { return 2 * schedule.clusters * heads; }
};

// Lays the rows' contexts end to end, and cuts that line into an equal share for each cluster.
void PlanMla(cudaStream_t stream, const MlaPlanJob& job);

}  // namespace conclave::kernels::cuda
