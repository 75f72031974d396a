#pragma once

#include <absl/functional/function_ref.h>

#include "kernels/cpu/thread_pool.h"
#include "kernels/operands.h"

namespace conclave::kernels::cpu {

// A row of a step that belongs to a sequence.
struct LiveRow {
  int index;
  int position;
  const SequenceRows& sequence;
};

inline LiveRow RowOf(const SequenceRows& sequence, int index) {
  return {sequence.first_row + index, sequence.first_position + index, sequence};
}

inline void ForEachLiveRow(ThreadPool& pool, SequenceBatch batch, int64_t cost_of_each,
                           absl::FunctionRef<void(const LiveRow&)> body) {
  pool.ForEachTask(
      batch.count,
      [&](int sequence) -> ThreadPool::JobSize {
        const int rows = batch.sequences[sequence].row_count;
        return {.tasks = rows, .cost = cost_of_each * rows};
      },
      [&](int sequence, int index) { body(RowOf(batch.sequences[sequence], index)); });
}

}  // namespace conclave::kernels::cpu
