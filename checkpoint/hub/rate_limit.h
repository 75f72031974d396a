// Waiting for a hub that has asked for fewer requests.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include <absl/status/status.h>

#include "checkpoint/hub/settings.h"

namespace conclave::checkpoint {

// Called several times a second during a wait, which an error of its own ends. May be null.
using Tick = std::function<absl::Status()>;

absl::Status Sleep(std::chrono::steady_clock::duration duration, const Tick& tick);

// The waits of one request.
class RateLimitWaits {
 public:
  // `settings` must outlive this.
  explicit RateLimitWaits(const HubSettings& settings) : settings_(settings) {}

  // Logs a line and sleeps, for longer each time and no less than the hub has `stated`. Returns
  // kDeadlineExceeded at once if the waits would add up to more than two of the hub's windows.
  absl::Status Wait(std::optional<std::chrono::seconds> stated, const Tick& tick);

 private:
  const HubSettings& settings_;
  std::chrono::seconds waited_{0};
  std::chrono::seconds least_{1};
};

}  // namespace conclave::checkpoint
