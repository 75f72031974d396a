#include "worker/health/pulse.h"

#include <utility>

#include <fmt/core.h>

namespace conclave::worker {

std::optional<std::string> StallDetector::Look(const Pulse& pulse,
                                               std::chrono::nanoseconds processor_time,
                                               bool gpu_stuck,
                                               std::chrono::milliseconds since_last_look) {
  const Pace pace = pulse.pace();
  const uint64_t beats = pulse.beats();
  const bool beat = std::exchange(beats_, beats) != beats || pace == Pace::kUnwatched;
  const bool computed = std::exchange(processor_time_, processor_time) != processor_time;
  beatless_for_ += since_last_look;
  blocked_for_ += since_last_look;
  gpu_stuck_for_ += since_last_look;
  if (!gpu_stuck || pace == Pace::kUnwatched) gpu_stuck_for_ = {};
  if (beat) beatless_for_ = {};
  if (beat || computed || pace == Pace::kSlow) blocked_for_ = {};

  if (gpu_stuck_for_ >= limits_.blocked) {
    return fmt::format(
        "its GPU has hung: with no other rank to wait for, it made no progress for {} ms; look "
        "for Xid errors in dmesg",
        gpu_stuck_for_.count());
  }
  if (blocked_for_ >= limits_.blocked) {
    return fmt::format("it stopped making steps, and has been blocked for {} ms",
                       blocked_for_.count());
  }
  if (beatless_for_ >= limits_.beatless) {
    return fmt::format("it stopped making steps, and has been in one operation for {} ms",
                       beatless_for_.count());
  }
  return std::nullopt;
}

}  // namespace conclave::worker
