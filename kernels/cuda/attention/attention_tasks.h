// How the blocks of an attention kernel take their tasks. The grid is what the card holds at once,
// and a block that is done takes the next, since tasks differ greatly in length.
#pragma once

#include <cstdint>

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/attention/attention_splits.h"
#include "kernels/cuda/runtime/collectives.h"

namespace conclave::kernels::cuda {

// It lies in shared memory. In registers, the task and all that the compiler derives from it would
// crowd out the sums.
template <typename Task>
struct TaskBoard {
  Task task;
  SpreadRule rule;
  bool has_task;
};

// Called by the whole block. One warp calls find(rule, index, task), which says whether there are
// so many tasks, and then all call run(task).
template <typename Job, typename Task>
__device__ __forceinline__ void ForEachTask(const Job& job, uint32_t* counter,
                                            TaskBoard<Task>& board, auto find, auto run) {
  for (bool first = true;; first = false) {
    if (WarpIndex() == 0) {
      const SpreadRule rule = first ? ChooseSpreadRule(job) : board.rule;
      unsigned index = blockIdx.x;
      if (!first && LaneIndex() == 0) index = gridDim.x + atomicAdd(counter, 1);
      Task task;
      const bool found = find(rule, static_cast<int>(__shfl_sync(kAllLanes, index, 0)), task);
      __syncwarp();
      if (LaneIndex() == 0) board = {task, rule, found};
    }
    __syncthreads();
    if (!board.has_task) return;
    run(board.task);
    __syncthreads();
  }
}

// This thread's kPairs pairs of sums over the earlier splits. They must stay in float32, whatever
// the output's type, and the registers have no room for them.
template <int kPairs>
class ParkedSums {
 public:
  static_assert(2 * kPairs <= AttentionMemory::kMostSumsOfAThread);

  __device__ explicit ParkedSums(float* parked)
      : first_(reinterpret_cast<float2*>(parked) +
               (static_cast<int>(blockIdx.x) * WarpCount() + WarpIndex()) * kPairs * kLanes +
               LaneIndex()) {}

  __device__ float2& operator[](int pair) const { return first_[pair * kLanes]; }

 private:
  float2* first_;
};

}  // namespace conclave::kernels::cuda
