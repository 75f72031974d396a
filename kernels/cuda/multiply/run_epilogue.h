// What the last block of a multiply does with its Epilogue.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/cache_writing.h"
#include "kernels/cuda/multiply/epilogue.h"
#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/rows/routing.h"
#include "kernels/cuda/runtime/collectives.h"

namespace conclave::kernels::cuda {

// RunEpilogue uses this much from the start of the block's shared memory.
inline constexpr size_t kEpilogueSharedBytes = kCollectiveBytes;

// GroupByExpert by one block, in which each thread reads all the assignments. As an unsigned
// number, kElsewhere sorts last.
__device__ inline void GroupFewByExpert(const GroupJob& job) {
  const auto expert_of = [&](int assignment) {
    return static_cast<uint32_t>(job.experts[assignment]);
  };
  const auto count_before = [&](uint32_t expert, int assignment) {
    int before = 0;
    for (int other = 0; other < job.assignments(); ++other) {
      before += expert_of(other) < expert || (expert_of(other) == expert && other < assignment);
    }
    return before;
  };
  for (int expert = ThreadIndex(); expert <= job.out.experts; expert += ThreadCount()) {
    job.out.offsets[expert] = count_before(expert, 0);
  }
  for (int index = ThreadIndex(); index < job.assignments(); index += ThreadCount()) {
    const bool is_here = job.experts[index] != kElsewhere;
    const int slot = is_here ? count_before(expert_of(index), index) : kElsewhere;
    job.out.slots[index] = slot;
    if (is_here) job.out.source_rows[slot] = index / job.per_row;
  }
}

// Called by the whole block, once every output of the multiply is visible to it. Inlined, it would
// compete with the multiply for registers.
__device__ inline __attribute__((noinline)) void RunEpilogue(const Epilogue& epilogue) {
  for (int row = 0; row < epilogue.norm.in.count; ++row) {
    __syncthreads();
    NormRow(epilogue.norm, row);
  }
  for (int head = WarpIndex(); head < epilogue.heads.heads(); head += WarpCount()) {
    RotateAndStoreHead(epilogue.heads, head);
  }
  for (int row = WarpIndex(); row < epilogue.route.logits.count; row += WarpCount()) {
    RouteRow(epilogue.route, row);
  }
  if (epilogue.group.out.offsets == nullptr) return;
  __syncthreads();
  GroupFewByExpert(epilogue.group);
}

}  // namespace conclave::kernels::cuda
