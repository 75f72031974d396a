#include <cmath>

#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/router_row.h"

namespace conclave::kernels::cuda {
namespace {

// Orders by selection score, and among equals puts the lower index above.
__device__ uint64_t Rank(float selection_score, int index) {
  return uint64_t{OrderedKey(selection_score)} << 32 | ~static_cast<uint32_t>(index);
}

// A bit for each group that may be chosen from. A lane takes a group.
__device__ unsigned KeptGroups(const RouterRow& row) {
  static_assert(kMaxRoutingGroups <= kLanes);
  const int group = LaneIndex();
  const uint64_t own = group < row.rule.groups ? Rank(row.GroupSelectionScore(group), group) : 0;
  int better = 0;
  for (int other = 0; other < row.rule.groups; ++other) {
    better += __shfl_sync(kAllLanes, own, other) > own ? 1 : 0;
  }
  return __ballot_sync(kAllLanes, better < row.rule.kept_groups);
}

// Each round finds the greatest rank below that of the round before. A choice is written by the
// lane that will weigh it. Returns the first choice.
__device__ int Choose(const RouterRow& row, int32_t* chosen, int count) {
  const unsigned kept = row.drops_groups() ? KeptGroups(row) : 0;
  const int group_size = row.group_size();
  uint64_t last = UINT64_MAX;
  int first_choice = 0;
  for (int choice = 0; choice < count; ++choice) {
    uint64_t best = 0;
#pragma unroll 4
    for (int expert = LaneIndex(); expert < row.experts; expert += kLanes) {
      if (row.drops_groups() && (kept >> expert / group_size & 1) == 0) continue;
      const uint64_t rank = Rank(row.SelectionScore(expert), expert);
      if (rank < last && rank > best) best = rank;
    }
    last = WarpReduce(best, Largest());
    if (choice == 0) first_choice = static_cast<int32_t>(~last);
    if (choice % kLanes == LaneIndex()) chosen[choice] = static_cast<int32_t>(~last);
  }
  return first_choice;
}

// A warp takes a row.
__global__ void RouteKernel(Rows logits, RoutingRule rule, const float* bias, Routing out) {
  const int row = WarpIndexInGrid();
  if (row >= logits.count) return;
  int32_t* chosen = out.experts + ptrdiff_t{row} * out.per_row;
  float* weights = out.weights + ptrdiff_t{row} * out.per_row;
  if (out.live_rows != nullptr && row >= *out.live_rows) {
    for (int choice = LaneIndex(); choice < out.per_row; choice += kLanes) {
      chosen[choice] = kElsewhere;
      weights[choice] = 0;
    }
    return;
  }

  const RouterRow router{logits.row(row), logits.width, rule, bias};
  float largest = 0;
  if (out.table == nullptr) {
    largest = router.logits[Choose(router, chosen, out.per_row)];
  } else {
    const int32_t* listed = out.table + ptrdiff_t{out.tokens[row]} * out.per_row;
    for (int choice = LaneIndex(); choice < out.per_row; choice += kLanes) {
      chosen[choice] = listed[choice];
    }
  }
  float total = 0;
  if (rule.renormalizes) {
    for (int choice = LaneIndex(); choice < out.per_row; choice += kLanes) {
      total += router.Score(chosen[choice], largest);
    }
  } else if (router.is_softmax()) {
    for (int expert = LaneIndex(); expert < router.experts; expert += kLanes) {
      total += router.Score(expert, largest);
    }
  }
  total = WarpReduce(total, Sum());
  for (int choice = LaneIndex(); choice < out.per_row; choice += kLanes) {
    weights[choice] = router.Weight(router.Score(chosen[choice], largest), total);
  }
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

// A thread takes one channel of one row.
__global__ void CombineExpertsKernel(Rows outputs, const int32_t* slots, Routing routing,
                                     float scale, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  const int channel = static_cast<int>(blockIdx.y) * ThreadCount() + ThreadIndex();
  if (channel >= out.width) return;
  const float before = out.row(row)[channel];
  const int end = (row + 1) * routing.per_row;
  float sum = 0;
  for (int first = row * routing.per_row; first < end; first += kChoicesAtOnce) {
    float terms[kChoicesAtOnce];
    float weights[kChoicesAtOnce];
#pragma unroll
    for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
      const int32_t slot = first + choice < end ? slots[first + choice] : kElsewhere;
      terms[choice] = slot == kElsewhere ? 0 : outputs.row(slot)[channel];
      weights[choice] = slot == kElsewhere ? 0 : routing.weights[first + choice];
    }
#pragma unroll
    for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
      sum = fmaf(weights[choice], terms[choice], sum);
    }
  }
  out.row(row)[channel] = fmaf(scale, sum, before);
}

}  // namespace

void Route(cudaStream_t stream, Rows logits, RoutingRule rule, const float* bias, Routing out) {
  Launch(RouteKernel, WarpPerItem(logits.count), stream, logits, rule, bias, out);
}

void GroupByExpert(cudaStream_t stream, const int32_t* experts, int rows, int per_row,
                   ExpertGroups out) {
  const int assignments = rows * per_row;
  const int threads = ThreadsFor(assignments / kAssignmentsPerLane);
  Launch(GroupByExpertKernel, {dim3(out.experts + 1), dim3(threads), kCollectiveBytes}, stream,
         experts, assignments, per_row, out);
}

void CombineExperts(cudaStream_t stream, Rows outputs, const int32_t* slots, Routing routing,
                    float scale, Rows out) {
  const int threads = ThreadsFor(out.width, 256);
  Launch(CombineExpertsKernel,
         {dim3(out.count, DivideRoundingUp(out.width, threads)), dim3(threads)}, stream, outputs,
         slots, routing, scale, out);
}

}  // namespace conclave::kernels::cuda
