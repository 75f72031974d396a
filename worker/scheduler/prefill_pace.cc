#include "worker/scheduler/prefill_pace.h"

#include <algorithm>
#include <ranges>

namespace conclave::worker {
namespace {

// In large models a row's multiplies cost about as much as attending to this many positions. Where
// that is wrong, the next step's time corrects the allowance.
constexpr int64_t kPositionsPerRow = 4096;
// Steps vary, so the aim is under the budget.
constexpr double kAimedShare = 0.8;

}  // namespace

int64_t PrefillWork(int position, int rows) {
  return rows * (kPositionsPerRow + position + rows / 2);
}

int RowsWithin(int64_t work, int position, int rows) {
  const auto counts = std::views::iota(1, rows + 1);
  const auto first_over = std::ranges::partition_point(
      counts, [&](int count) { return PrefillWork(position, count) <= work; });
  return static_cast<int>(first_over - counts.begin());
}

void PrefillPace::OnStep(std::span<const StepHeader> headers, std::chrono::duration<double> took) {
  group_decodes_ = std::ranges::max(headers, {}, &StepHeader::drafting).drafting > 0;
  const auto work =
      static_cast<double>(std::ranges::max(headers, {}, &StepHeader::prefill_work).prefill_work);
  const auto aim = kAimedShare * budget_;
  // A time of decoding that is out of date must not pass for room in the budget.
  decode_time_ = work <= 0 ? took : std::min(decode_time_, took);
  if (work <= 0) return;
  if (took > decode_time_ + aim) {
    work_in_budget_ = work * (aim / (took - decode_time_));
  } else if (took.count() > 0) {
    // A small step is mostly overhead, so it shows only that at least this much fits.
    work_in_budget_ = std::max(work_in_budget_, work * ((decode_time_ + aim) / took));
  }
}

int64_t PrefillPace::allowance() const {
  if (!group_decodes_ || budget_.count() == 0 || work_in_budget_ >= 0x1p62) return kUnlimitedWork;
  return static_cast<int64_t>(work_in_budget_);
}

}  // namespace conclave::worker
