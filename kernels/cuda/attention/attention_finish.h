// The kernel that follows attention's own, and writes the rows that it does not: those of spread
// sequences, and padding. attention_splits.h says what a Job is.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/attention/attention_splits.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {

// Merges one column of the output over a row's splits, with many loads in flight.
__device__ inline float MergePartials(const Partials& partials, const SequencePlan& plan, int row,
                                      int column, const float* sinks) {
  constexpr int kSplitsAtOnce = 16;
  const float* head =
      plan.Partial(partials, row - plan.rows.first_row, column / partials.value_width, 0);
  Softmax merged;
  float sum = 0;
  for (int first = 0; first < plan.splits; first += kSplitsAtOnce) {
    float next_sums[kSplitsAtOnce];
    Softmax next[kSplitsAtOnce];
#pragma unroll
    for (int index = 0; index < kSplitsAtOnce; ++index) {
      const ptrdiff_t split = std::min(first + index, plan.splits - 1);
      const float* partial = head + split * partials.slot_width();
      next_sums[index] = partial[column % partials.value_width];
      next[index] = *reinterpret_cast<const Softmax*>(partial + partials.softmax_offset);
    }
#pragma unroll
    for (int index = 0; index < kSplitsAtOnce; ++index) {
      if (first + index < plan.splits) sum = MergeSplit(merged, next[index])(sum, next_sums[index]);
    }
  }
  return sum * FinalScale(merged, sinks, column / partials.value_width);
}

template <typename Job>
__global__ void FinishKernel(Job job, uint32_t* task_counters) {
  const int row = static_cast<int>(blockIdx.x);
  if (row == 0 && blockIdx.y == 0 && ThreadIndex() < AttentionMemory::kTaskCounters) {
    task_counters[ThreadIndex()] = 0;
  }
  const SequencePlan plan = PlanOfRow(job, row);
  if (plan.rows.row_count > 0 && !plan.spread()) return;
  for (int column = static_cast<int>(blockIdx.y) * ThreadCount() + ThreadIndex();
       column < job.out.width; column += static_cast<int>(gridDim.y) * ThreadCount()) {
    RowOf(job.out, row)
        .Store(column,
               plan.spread() ? MergePartials(job.partials, plan, row, column, job.late_sinks) : 0);
  }
}

// Few rows are cut into many blocks. Many rows are mostly prefill, whose blocks have nothing to do.
template <typename Job>
void LaunchFinish(cudaStream_t stream, const AttentionMemory& memory, const Job& job) {
  constexpr int kBlocksPerMultiprocessor = 8;
  const int threads = ThreadsFor(job.out.width / 2, 128);
  const int per_row = std::clamp(kBlocksPerMultiprocessor * memory.multiprocessors / job.out.count,
                                 1, DivideRoundingUp(job.out.width, threads));
  Launch(FinishKernel<Job>, {dim3(job.out.count, per_row), dim3(threads)}, stream, job,
         memory.task_counters);
}

}  // namespace conclave::kernels::cuda
