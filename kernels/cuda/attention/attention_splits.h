// How attention over a long context is shared out, and how the shares are put together again.
//
// The context is cut into splits. A query attends to each split on its own, and the results are
// merged from first to last by MergeSplit. Either one block does so as it goes, or each split has a
// block that leaves a partial result in the scratch. The arithmetic is the same, so the choice is
// free. It depends on context lengths, which only the device knows: every warp works it out for
// itself, which is quicker than a kernel for the purpose.
//
// A Job has the members `out`, `batch`, `row_limit` and `partials`. Its FirstSplit(rows) and
// EndSplit(rows) bound the splits that any of a sequence's rows sees, and Context(rows) is how many
// cached rows the last of them sees.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"
#include "kernels/cuda/runtime/scratch.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

inline constexpr int kSplitTokens = 256;
// A sequence with more rows in the step has work enough for the card without being spread.
inline constexpr int kMaxSpreadRows = 64;
static_assert(kMaxSpreadRows < kLeastChunkRows);

// A slot holds one row's partial result for one split. For each head, that is value_width sums and
// then a Softmax.
struct Partials {
  float* data;
  int heads;
  int value_width;
  int softmax_offset;
  int slots;

  Partials(Scratch scratch, int head_count, int sums)
      : data(reinterpret_cast<float*>(scratch.data)),
        heads(head_count),
        value_width(sums),
        softmax_offset(RoundUp(sums, 2)),
        slots(static_cast<int>(scratch.bytes / sizeof(float) / slot_width())) {}

  constexpr int width() const { return softmax_offset + 2; }
  constexpr int slot_width() const { return heads * width(); }
};

// Of a query over some positions: the largest score, and the sum of the weights, each of which is
// 2^(score - largest).
struct alignas(8) Softmax {
  float largest = -kInfinity;
  float total = 0;
};

// What a query's merged sums are multiplied by. Sinks, if there are any, enter only here, so that
// no split need know whether it is the first.
__device__ inline float FinalScale(Softmax merged, const float* sinks, int head) {
  if (sinks == nullptr) return 1 / merged.total;
  const float sink = __fmul_rn(__ldg(sinks + head), std::numbers::log2e_v<float>);
  return 1 / __fadd_rn(merged.total, exp2f(__fsub_rn(sink, merged.largest)));
}

// What to subtract from scores. Where nothing is visible yet, the largest would give NaN.
__device__ inline float ScoreBase(float largest) { return largest == -kInfinity ? 0 : largest; }

// Puts together a sum over the earlier splits and that over the next.
struct Blend {
  float earlier_factor;
  float next_factor;

  __device__ float operator()(float earlier, float next) const {
    return fmaf(next, next_factor, earlier * earlier_factor);
  }
};

// A split of which the query sees nothing changes nothing.
__device__ inline Blend MergeSplit(Softmax& merged, Softmax next) {
  const float largest = fmaxf(merged.largest, next.largest);
  const float base = ScoreBase(largest);
  const Blend blend{Exp2(merged.largest - base), Exp2(next.largest - base)};
  merged = {largest, blend(merged.total, next.total)};
  return blend;
}

struct SequencePlan {
  static constexpr int kNotSpread = -1;

  SequenceRows rows;
  int first_slot = kNotSpread;  // of [row_count][splits]
  int first_split = 0;          // these are the splits that any of the rows sees
  int splits = 0;

  constexpr bool spread() const { return first_slot != kNotSpread; }

  // Where a head's partial result is. `split` counts from first_split.
  __device__ float* Partial(const Partials& partials, int row, int head, int split) const {
    const ptrdiff_t slot = first_slot + row * splits + split;
    return partials.data + slot * partials.slot_width() + head * partials.width();
  }

  __device__ SequencePlan OfLane(int lane) const {
    const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {{get(rows.first_row), get(rows.row_count), get(rows.first_position),
             get(rows.table_offset)},
            get(first_slot),
            get(first_split),
            get(splits)};
  }
};

// A sequence's claim on the slots.
struct SlotClaim {
  // Contexts are ranked in steps of up to a quarter of their length.
  static constexpr int kRanks = 128;

  SequencePlan plan;
  int slots = 0;
  int rank = 0;

  // A lane beyond the last sequence gets one of no rows.
  template <typename Job>
  __device__ SlotClaim(const Job& job, int index) {
    if (index < job.batch.count) plan.rows = job.batch.sequences[index];
    plan.first_split = job.FirstSplit(plan.rows);
    plan.splits = job.EndSplit(plan.rows) - plan.first_split;
    const bool gains = plan.splits > 1 && plan.rows.row_count <= kMaxSpreadRows;
    // A sequence that could never fit must not keep the others out.
    if (!gains || plan.rows.row_count * plan.splits > job.partials.slots) return;
    slots = plan.rows.row_count * plan.splits;
    const auto context = static_cast<float>(job.Context(plan.rows));
    rank = static_cast<int>(__float_as_uint(context) - __float_as_uint(1)) >> 21;
  }
};

// The longest contexts are spread first, since one block would take the longest over them. All
// above `rank` are, in the first `slots_above` slots, and then those of that rank while slots last.
struct SpreadRule {
  int rank;
  int slots_above;
};

// Called by a whole warp.
template <typename Job>
__device__ SpreadRule ChooseSpreadRule(const Job& job) {
  const int too_many = job.partials.slots + 1;
  const auto above = [&](int rank) {
    int slots = 0;
    for (int index = LaneIndex(); index < job.batch.count; index += kLanes) {
      const SlotClaim claim(job, index);
      if (claim.rank > rank) slots = std::min(slots + claim.slots, too_many);
    }
    return SpreadRule{rank, WarpReduce(slots, Sum())};
  };
  SpreadRule rule = above(0);
  if (rule.slots_above < too_many) return rule;
  rule = {SlotClaim::kRanks, 0};
#pragma unroll 1
  for (int step = SlotClaim::kRanks / 2; step > 0; step /= 2) {
    const SpreadRule lower = above(rule.rank - step);
    if (lower.slots_above < too_many) rule = lower;
  }
  return rule;
}

// Plans the sequences in order, one for each lane at a time.
template <typename Job>
class AttentionPlanner {
 public:
  __device__ AttentionPlanner(const Job& job, SpreadRule rule)
      : job_(job), rank_(rule.rank), used_at_rank_(rule.slots_above) {}

  __device__ bool done() const { return next_ >= job_.batch.count; }

  __device__ SequencePlan Next() {
    SlotClaim claim(job_, next_ + LaneIndex());
    next_ += kLanes;
    Grant(claim.rank > rank_ ? claim.slots : 0, used_above_, claim.plan);
    Grant(claim.rank == rank_ ? claim.slots : 0, used_at_rank_, claim.plan);
    return claim.plan;
  }

 private:
  __device__ void Grant(int wanted, int& used, SequencePlan& plan) const {
    const int end = used + WarpRunningSum(wanted);
    if (wanted > 0 && end <= job_.partials.slots) plan.first_slot = end - wanted;
    used = std::min(__shfl_sync(kAllLanes, end, kLanes - 1), job_.partials.slots);
  }

  const Job& job_;
  int rank_;
  int next_ = 0;
  int used_above_ = 0;
  int used_at_rank_;
};

// The plan of the sequence that holds a row, or for padding one of no rows.
template <typename Job>
__device__ SequencePlan PlanOfRow(const Job& job, int row) {
  for (AttentionPlanner<Job> planner(job, ChooseSpreadRule(job)); !planner.done();) {
    const SequencePlan plan = planner.Next();
    const unsigned found = __ballot_sync(kAllLanes, HoldsRow(plan.rows, row));
    if (found != 0) return plan.OfLane(FirstLane(found));
  }
  return {};
}

// Each sequence has count_tasks(plan) tasks. Finds the one with the step's task number `index`, if
// there are so many, and makes `index` count from that sequence's first.
template <typename Job, typename CountTasks>
__device__ bool FindPlanOfTask(const Job& job, SpreadRule rule, CountTasks count_tasks, int& index,
                               SequencePlan& found) {
  for (AttentionPlanner<Job> planner(job, rule); !planner.done();) {
    const SequencePlan plan = planner.Next();
    const int tasks = plan.rows.row_count < job.row_limit ? count_tasks(plan) : 0;
    const int end = WarpRunningSum(tasks);
    if (const unsigned lanes = __ballot_sync(kAllLanes, index < end); lanes != 0) {
      found = plan.OfLane(FirstLane(lanes));
      index -= __shfl_sync(kAllLanes, end - tasks, FirstLane(lanes));
      return true;
    }
    index -= __shfl_sync(kAllLanes, end, kLanes - 1);
  }
  return false;
}

}  // namespace conclave::kernels::cuda
