// How a step's MLA is cut into tasks.
//
// All heads of a row see the same cached rows, so a task is some heads of one row, over one split
// or over all. What a row sees is a list of items: its recent rows in order, then its compressed
// ones. The splits of that list follow from the row's position alone.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/attention_splits.h"
#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

// A tile has an item for each lane.
inline constexpr int kTileItems = kLanes;
inline constexpr int kTaskHeads = 32;

struct LatentJob {
  Rows queries;
  Rows out;
  SequenceBatch batch;
  int row_limit;
  LatentAttention attention;
  float score_scale;  // for an exponential to base 2
  Partials partials;
  float* parked;
  int head_tiles;
  // A split's partial result is about as large as kSplitTokens cached rows. So once there are so
  // many splits, they get longer instead.
  int max_splits;

  // Its own sinks belong to a row's first split.
  // NOLINTNEXTLINE(readability-identifier-naming): GQA's job has a field of this name.
  static constexpr const float* late_sinks = nullptr;

  constexpr int Items(int position) const {
    return attention.RecentRows(position) + attention.OtherRows(position);
  }
  constexpr int SplitItems(int items) const {
    return std::max(RoundUp(DivideRoundingUp(items, max_splits), kTileItems), int{kSplitTokens});
  }

  static constexpr int FirstSplit(const SequenceRows& /*rows*/) { return 0; }
  constexpr int EndSplit(const SequenceRows& rows) const {
    return std::min(DivideRoundingUp(Context(rows), kSplitTokens), max_splits);
  }
  // An earlier row may see more of an unfinished pool than the last does.
  constexpr int Context(const SequenceRows& rows) const {
    return Items(rows.first_position + rows.row_count - 1) + attention.pool - 1;
  }
};

struct LatentTask {
  int row = 0;
  int position = 0;
  int table_offset = 0;
  int first_head = 0;
  int split_items = 0;
  int begin = 0;  // items; the range may be empty
  int end = 0;
  float* partial = nullptr;  // of head 0, if the sequence is spread

  // Beyond the task, it is a row that is not kept.
  __device__ RowPlace FindItem(const LatentJob& job, int item) const {
    if (item >= end) return {};
    const LatentAttention& attention = job.attention;
    const int other = item - attention.RecentRows(position);
    if (other < 0) return FindRow(attention.recent, table_offset, position + 1 + other);
    if (attention.own != nullptr)
      return {const_cast<std::byte*>(attention.OwnRow(row, other)), 0, 0};
    if (attention.selected == nullptr) return FindRow(attention.compressed, table_offset, other);
    const int entry = __ldg(attention.selected + ptrdiff_t{row} * attention.selected_per_row +
                            other / attention.pool);
    if (entry == kNoEntry) return {};
    if (!attention.selects_recent()) return FindRow(attention.compressed, table_offset, entry);
    return FindRow(attention.recent, table_offset, entry * attention.pool + other % attention.pool);
  }
};

// Finds task number `index`, if there are so many. Tasks that read the same items are neighbours,
// and so find them in the second-level cache.
__device__ inline bool FindLatentTask(const LatentJob& job, SpreadRule rule, int index,
                                      LatentTask& task) {
  const auto count_tasks = [&](const SequencePlan& plan) {
    return job.head_tiles * plan.rows.row_count * (plan.spread() ? plan.splits : 1);
  };
  SequencePlan plan;
  if (!FindPlanOfTask(job, rule, count_tasks, index, plan)) return false;
  const int row = index / job.head_tiles % plan.rows.row_count;
  const int split = index / job.head_tiles / plan.rows.row_count;
  task = {.row = plan.rows.first_row + row,
          .position = plan.rows.first_position + row,
          .table_offset = plan.rows.table_offset,
          .first_head = index % job.head_tiles * kTaskHeads};
  task.end = job.Items(task.position);
  task.split_items = job.SplitItems(task.end);
  if (plan.spread()) {
    task.begin = split * task.split_items;
    task.end = std::min(task.end, task.begin + task.split_items);
    task.partial = plan.Partial(job.partials, row, 0, split);
  }
  return true;
}

}  // namespace conclave::kernels::cuda
