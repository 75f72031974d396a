#include "worker/health/step_tally.h"

#include <utility>

namespace conclave::worker {

StepTally::StepTally() {
  constexpr size_t kStepsBetweenHeartbeats = 4096;
  step_seconds_.reserve(kStepsBetweenHeartbeats);
}

void StepTally::AddStep(std::chrono::nanoseconds duration) {
  const Lock lock(mutex_);
  step_seconds_.push_back(std::chrono::duration<float>(duration).count());
}

void StepTally::AddWait(std::chrono::nanoseconds duration) {
  const Lock lock(mutex_);
  waited_ += duration;
}

void StepTally::AddExpertRows(int layer, std::span<const int32_t> offsets) {
  const Lock lock(mutex_);
  if (layer >= std::ssize(rows_)) rows_.resize(layer + 1);
  std::vector<int64_t>& rows = rows_[layer];
  rows.resize(offsets.size() - 1);
  for (size_t expert = 0; expert < rows.size(); ++expert) {
    rows[expert] += offsets[expert + 1] - offsets[expert];
  }
}

bool StepTally::has_steps() const {
  const Lock lock(mutex_);
  return !step_seconds_.empty();
}

control::StepStatistics StepTally::Take() {
  control::StepStatistics statistics;
  const Lock lock(mutex_);
  if (step_seconds_.empty()) return statistics;
  statistics.mutable_step_seconds()->Add(step_seconds_.begin(), step_seconds_.end());
  step_seconds_.clear();
  statistics.set_exchange_seconds(std::exchange(waited_, {}).count());
  for (int layer = 0; layer < std::ssize(rows_); ++layer) {
    for (int expert = 0; expert < std::ssize(rows_[layer]); ++expert) {
      if (rows_[layer][expert] == 0) continue;
      control::StepStatistics::ExpertRows& entry = *statistics.add_expert_rows();
      entry.set_layer(layer);
      entry.set_expert(expert);
      entry.set_rows(std::exchange(rows_[layer][expert], 0));
    }
  }
  return statistics;
}

}  // namespace conclave::worker
