// The thread that speaks for a worker while the one that steps is busy.
#pragma once

#include <chrono>
#include <condition_variable>
#include <ctime>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"
#include "worker/health/peer_probe.h"
#include "worker/health/step_tally.h"
#include "worker/health/vitals.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/inbox.h"

namespace conclave::worker {

// Sends heartbeats, probes the peers, and watches the thread that started it and its GPU. If either
// stalls, the monitor tells the coordinator, calls `on_stall`, and falls silent.
class Monitor {
 public:
  // These must outlive the monitor.
  struct Surroundings {
    StepWatch& watch;
    Vitals& vitals;
    CoordinatorLink& link;
    Inbox& inbox;
    const std::function<void()>& on_stall;
  };

  // Peers reach it at `host`.
  static absl::StatusOr<std::unique_ptr<Monitor>> Start(const control::Welcome& welcome,
                                                        const std::string& host,
                                                        Surroundings surroundings);

  void SetPeers(const control::Peers& peers);

 private:
  Monitor(const control::Welcome& welcome, std::unique_ptr<PeerProbe> probe,
          Surroundings surroundings);
  void Run(const std::stop_token& stop);
  std::optional<std::string> LookForStall();
  void SendHeartbeat() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReportStall(const std::string& reason) const;
  std::chrono::nanoseconds WatchedProcessorTime() const;

  const Surroundings around_;
  const std::chrono::milliseconds beat_period_;
  clockid_t watched_clock_{};
  StallDetector stalls_;
  control::GpuActivity gpu_ = control::GPU_ACTIVITY_IDLE;
  std::vector<std::string> unreachable_;
  Mutex mutex_;
  const std::unique_ptr<PeerProbe> probe_ ABSL_PT_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace conclave::worker
