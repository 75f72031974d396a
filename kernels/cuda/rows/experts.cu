#include <algorithm>
#include <cmath>

#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/rows/routing.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

__global__ void RouteKernel(RouteJob job) {
  if (WarpIndexInGrid() < job.logits.count) RouteRow(job, WarpIndexInGrid());
}

// A lane has so many assignments in flight.
constexpr int kAssignmentsPerLane = 4;

// Each expert has a block that reads all the assignments, which fit in the L2 cache. That needs no
// communication, so even the largest step is one launch. One more block takes those that are
// kElsewhere, which as an unsigned number sorts last.
__global__ void __launch_bounds__(kMaxBlockThreads)
    GroupByExpertKernel(const int32_t* experts, int assignments, int per_row, ExpertGroups out) {
  const bool elsewhere = static_cast<int>(blockIdx.x) == out.experts;
  const uint32_t own = elsewhere ? static_cast<uint32_t>(kElsewhere) : blockIdx.x;
  const int share = RoundUp(DivideRoundingUp(assignments, WarpCount()), kLanes);
  const int begin = WarpIndex() * share;
  const int end = std::min(begin + share, assignments);

  int lower = 0;
  int equal = 0;
#pragma unroll 8
  for (int index = begin + LaneIndex(); index < end; index += kLanes) {
    const auto expert = static_cast<uint32_t>(__ldg(experts + index));
    lower += expert < own ? 1 : 0;
    equal += expert == own ? 1 : 0;
  }
  const int offset = BlockReduce(lower, Sum());
  if (ThreadIndex() == 0) out.offsets[blockIdx.x] = offset;
  int next_slot = offset + __shfl_sync(kAllLanes, BlockRunningSum(equal) - equal, 0);

  for (int first = begin; first < end; first += kAssignmentsPerLane * kLanes) {
    bool matches[kAssignmentsPerLane];
#pragma unroll
    for (int turn = 0; turn < kAssignmentsPerLane; ++turn) {
      const int index = first + turn * kLanes + LaneIndex();
      matches[turn] = index < end && static_cast<uint32_t>(__ldg(experts + index)) == own;
    }
#pragma unroll
    for (int turn = 0; turn < kAssignmentsPerLane; ++turn) {
      const int index = first + turn * kLanes + LaneIndex();
      const unsigned matching = __ballot_sync(kAllLanes, matches[turn]);
      const int slot = next_slot + CountLanesBefore(matching);
      next_slot += __popc(matching);
      if (!matches[turn]) continue;
      out.slots[index] = elsewhere ? kElsewhere : slot;
      if (!elsewhere) out.source_rows[slot] = index / per_row;
    }
  }
}

// The outputs of so many choices are in flight in each thread.
constexpr int kChoicesAtOnce = 8;

__device__ float WeighedSum(const CombineJob& job, int row, int channel) {
  const int end = (row + 1) * job.routing.per_row;
  float sum = 0;
  for (int first = row * job.routing.per_row; first < end; first += kChoicesAtOnce) {
    float terms[kChoicesAtOnce];
    float weights[kChoicesAtOnce];
#pragma unroll
    for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
      const int32_t slot = first + choice < end ? __ldg(job.slots + first + choice) : kElsewhere;
      terms[choice] = slot == kElsewhere ? 0 : RowOf(job.outputs, slot)[channel];
      weights[choice] = slot == kElsewhere ? 0 : __ldg(job.routing.weights + first + choice);
    }
#pragma unroll
    for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
      sum = fmaf(weights[choice], terms[choice], sum);
    }
  }
  return sum;
}

// A block takes a row.
__global__ void __launch_bounds__(kMaxBlockThreads) CombineExpertsKernel(CombineJob job) {
  const int row = static_cast<int>(blockIdx.x);
  if (job.mark.word != nullptr && row == 0 && ThreadIndex() == 0) *job.mark.word = job.mark.value;
  const Values out = RowOf(job.out, row);
  for (int channel = ThreadIndex(); channel < job.out.width; channel += ThreadCount()) {
    out.Store(channel, fmaf(job.scale, WeighedSum(job, row, channel), out[channel]));
  }
  if (job.then.in.data == nullptr) return;
  __syncthreads();
  NormRow(job.then, row);
}

}  // namespace

void Route(cudaStream_t stream, const RouteJob& job) {
  Launch(RouteKernel, WarpPerItem(job.logits.count), stream, job);
}

void GroupByExpert(cudaStream_t stream, const GroupJob& job) {
  const int threads = ThreadsFor(job.assignments() / kAssignmentsPerLane);
  Launch(GroupByExpertKernel, {dim3(job.out.experts + 1), dim3(threads), kCollectiveBytes}, stream,
         job.experts, job.assignments(), job.per_row, job.out);
}

void CombineExperts(cudaStream_t stream, const CombineJob& job) {
  Launch(CombineExpertsKernel,
         {dim3(job.out.count), dim3(ThreadsFor(job.out.width / 2)), kCollectiveBytes}, stream, job);
}

}  // namespace conclave::kernels::cuda
