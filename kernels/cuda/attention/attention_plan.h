// How a step's GQA is cut into tasks. Splits start at multiples of kSplitTokens.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/attention/attention_splits.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct AttentionJob {
  Rows queries;
  Rows out;
  SequenceBatch batch;
  int row_limit = 0;
  bool leaves_narrow = false;
  PagedCache cache;
  int group = 0;          // query heads for each key head
  int window = 0;         // is never 0
  float score_scale = 0;  // for an exponential to base 2
  Partials partials;
  float* parked = nullptr;
  const float* late_sinks = nullptr;  // see FinalScale

  constexpr bool IsNarrow(int rows) const { return rows * group <= kMaxNarrowQueries; }
  constexpr int FirstVisible(int position) const { return std::max(position - window + 1, 0); }
  constexpr int FirstSplit(const SequenceRows& rows) const {
    return FirstVisible(rows.first_position) / kSplitTokens;
  }
  constexpr int EndSplit(const SequenceRows& rows) const {
    if (leaves_narrow && IsNarrow(rows.row_count)) return FirstSplit(rows);
    return DivideRoundingUp(rows.first_position + rows.row_count, kSplitTokens);
  }
  constexpr int Context(const SequenceRows& rows) const {
    return std::min(rows.first_position + rows.row_count, window);
  }
};

// A block's work: some of the queries that read one key head, over one split or over all. Among a
// sequence's queries for a key head, number q is row q / group and member q % group of the group.
struct AttentionTask {
  SequencePlan plan;
  int kv_head = 0;
  int first_query = 0;
  int end_query = 0;
  int begin = 0;  // positions; the range may be empty
  int end = 0;
  int split = 0;  // if the sequence is spread, counted from its first

  constexpr int PositionOf(int query, int group) const {
    return plan.rows.first_position + query / group;
  }
};

template <int kQueries>
__device__ int CountTasks(const AttentionJob& job, const SequencePlan& plan) {
  if (job.IsNarrow(plan.rows.row_count) != (kQueries == kMaxNarrowQueries)) return 0;
  return DivideRoundingUp(plan.rows.row_count * job.group, kQueries) * job.cache.kv_heads *
         (plan.spread() ? plan.splits : 1);
}

// `index` counts down from the sequence's last queries, so that its longest tasks start first.
template <int kQueries>
__device__ AttentionTask MakeTask(const AttentionJob& job, const SequencePlan& plan, int index) {
  const int queries = plan.rows.row_count * job.group;
  const int tiles = DivideRoundingUp(queries, kQueries);
  AttentionTask task{.plan = plan, .kv_head = index % job.cache.kv_heads};
  index /= job.cache.kv_heads;
  task.first_query = (tiles - 1 - index % tiles) * kQueries;
  task.end_query = std::min(task.first_query + kQueries, queries);
  task.begin = job.FirstVisible(task.PositionOf(task.first_query, job.group));
  task.end = task.PositionOf(task.end_query - 1, job.group) + 1;
  if (plan.spread()) {
    task.split = index / tiles;
    const int start = (plan.first_split + task.split) * kSplitTokens;
    task.begin = std::max(task.begin, start);
    task.end = std::min(task.end, start + kSplitTokens);
  }
  return task;
}

// Finds task number `index` among those for blocks of kQueries, if there are so many.
template <int kQueries>
__device__ bool FindTask(const AttentionJob& job, SpreadRule rule, int index, AttentionTask& task) {
  const auto count_tasks = [&](const SequencePlan& plan) {
    return CountTasks<kQueries>(job, plan);
  };
  SequencePlan plan;
  if (!FindPlanOfTask(job, rule, count_tasks, index, plan)) return false;
  task = MakeTask<kQueries>(job, plan, index);
  return true;
}

}  // namespace conclave::kernels::cuda
