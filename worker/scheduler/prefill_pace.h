// Keeps prefill from holding up a group's decoding, which waits for the slowest rank in each step.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <span>

#include "worker/exchange/communicator.h"

namespace conclave::worker {

inline constexpr int64_t kUnlimitedWork = std::numeric_limits<int64_t>::max();

// What `rows` of a prompt cost from `position` on, counted in pairs of a query and a key.
int64_t PrefillWork(int position, int rows);
// The most rows, up to `rows`, that cost no more than `work`.
int RowsWithin(int64_t work, int position, int rows);

// Learns from the steps' times how much work fits in the budget. The work is that of the group's
// busiest rank, so all ranks come to about the same allowance.
class PrefillPace {
 public:
  // A `budget` of zero is none.
  explicit PrefillPace(std::chrono::duration<double> budget) : budget_(budget) {}

  void OnStep(std::span<const StepHeader> headers, std::chrono::duration<double> took);
  // For the next step. There is no limit while nobody in the group decodes.
  int64_t allowance() const;

 private:
  std::chrono::duration<double> budget_;
  std::chrono::duration<double> decode_time_{};  // of the latest step with no prefill
  double work_in_budget_ = 0;
  bool group_decodes_ = false;
};

}  // namespace conclave::worker
