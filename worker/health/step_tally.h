// Gathers a rank's statistics between heartbeats.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"
#include "kernels/device_watch.h"
#include "worker/health/pulse.h"

namespace conclave::worker {

// Thread-safe.
class StepTally {
 public:
  StepTally();

  void AddStep(std::chrono::nanoseconds duration);
  void AddWait(std::chrono::nanoseconds duration);
  // Expert e of the layer computed the rows from offsets[e] to offsets[e + 1].
  void AddExpertRows(int layer, std::span<const int32_t> offsets);

  bool has_steps() const;
  control::StepStatistics Take();

 private:
  mutable Mutex mutex_;
  std::vector<float> step_seconds_ ABSL_GUARDED_BY(mutex_);
  std::chrono::duration<double> waited_ ABSL_GUARDED_BY(mutex_){};
  std::vector<std::vector<int64_t>> rows_ ABSL_GUARDED_BY(mutex_);  // by layer and expert
};

// All that the thread that steps tells the one that watches it.
struct StepWatch {
  Pulse pulse;
  kernels::DeviceWatch device;
  StepTally tally;
};

}  // namespace conclave::worker
