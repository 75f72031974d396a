// The worker's side of the control protocol, for the life of one stream.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/status.h>

#include "conclave/control/control.pb.h"
#include "worker/engine.h"
#include "worker/group_member.h"
#include "worker/guidance/grammar_service.h"
#include "worker/health/monitor.h"
#include "worker/health/vitals.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/inbox.h"
#include "worker/preloader.h"
#include "worker/worker_options.h"

namespace conclave::worker {

// What a worker keeps from one session to the next.
struct WorkerState {
  Vitals& vitals;
  StepWatch watch;
  // Replaced only if it does not suit the coordinator's settings.
  std::unique_ptr<Engine> engine;
  std::optional<control::Hello::LastEpoch> last_epoch;
  // 0 while the worker can be in no epoch.
  std::atomic<std::chrono::milliseconds> drain_timeout{};
};

class Session {
 public:
  // All arguments must outlive the session.
  Session(const WorkerOptions& options, WorkerState& state, CoordinatorLink& link, Inbox& inbox)
      : options_(options), state_(state), link_(link), inbox_(inbox) {}

  // Obeys the coordinator and steps with the group. Returns OK when the stream ends, and otherwise
  // a failure that no new epoch can mend, which it has reported.
  absl::Status Run();

  // Empty until the coordinator has welcomed this worker.
  std::optional<int> rank() const { return rank_; }

 private:
  void SayHello();
  absl::Status Serve();
  absl::Status Handle(const control::CoordinatorMessage& message);
  absl::Status Prepare(const control::Welcome& welcome);
  absl::Status LoadEngine(const control::EngineSettings& settings);
  absl::Status BeginEpoch(const control::Epoch& epoch);
  absl::Status Connect(const control::Connect& connect);
  // Leaves the epoch if `status` says that it is over, and returns any other error.
  absl::Status LeaveEpochIfOver(const absl::Status& status);
  void LeaveEpoch();
  void ReportInterruption(uint64_t epoch, const absl::Status& reason, bool cannot_adopt);
  void SendReport();

  const WorkerOptions& options_;
  WorkerState& state_;
  CoordinatorLink& link_;
  Inbox& inbox_;
  // These five are set by the welcome.
  std::optional<int> rank_;
  std::string address_;
  std::unique_ptr<Monitor> monitor_;
  std::optional<GrammarService> grammars_;
  std::optional<Preloader> preloader_;
  std::unique_ptr<GroupMember> member_;  // null between epochs
};

}  // namespace conclave::worker
