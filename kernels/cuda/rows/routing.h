// Chooses and weighs one row's experts.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/router_row.h"

namespace conclave::kernels::cuda {

// Orders by selection score, and among equals puts the lower index above.
__device__ inline uint64_t SelectionRank(float selection_score, int index) {
  return uint64_t{OrderedKey(selection_score)} << 32 | ~static_cast<uint32_t>(index);
}

// A bit for each group that may be chosen from. A lane takes a group.
__device__ inline unsigned KeptGroups(const RouterRow& row) {
  static_assert(kMaxRoutingGroups <= kLanes);
  const int group = LaneIndex();
  const uint64_t own =
      group < row.rule.groups ? SelectionRank(row.GroupSelectionScore(group), group) : 0;
  int better = 0;
  for (int other = 0; other < row.rule.groups; ++other) {
    better += __shfl_sync(kAllLanes, own, other) > own ? 1 : 0;
  }
  return __ballot_sync(kAllLanes, better < row.rule.kept_groups);
}

// Each round finds the greatest rank below that of the round before. A choice is written by the
// lane that will weigh it. Returns the first choice.
__device__ inline int ChooseExperts(const RouterRow& row, int32_t* chosen, int count) {
  const unsigned kept = row.drops_groups() ? KeptGroups(row) : 0;
  const int group_size = row.group_size();
  uint64_t last = UINT64_MAX;
  int first_choice = 0;
  for (int choice = 0; choice < count; ++choice) {
    uint64_t best = 0;
#pragma unroll 4
    for (int expert = LaneIndex(); expert < row.experts; expert += kLanes) {
      if (row.drops_groups() && (kept >> expert / group_size & 1) == 0) continue;
      const uint64_t rank = SelectionRank(row.SelectionScore(expert), expert);
      if (rank < last && rank > best) best = rank;
    }
    last = WarpReduce(best, Largest());
    if (choice == 0) first_choice = static_cast<int32_t>(~last);
    if (choice % kLanes == LaneIndex()) chosen[choice] = static_cast<int32_t>(~last);
  }
  return first_choice;
}

// Called by a whole warp.
__device__ inline void RouteRow(const RouteJob& job, int row) {
  const auto [logits, rule, bias, out] = job;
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
    largest = router.logits[ChooseExperts(router, chosen, out.per_row)];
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
    weights[choice] =
        router.Weight(router.Score(chosen[choice], largest), total) * out.ScaleOf(chosen[choice]);
  }
}

}  // namespace conclave::kernels::cuda
