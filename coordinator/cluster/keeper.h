// Hears the workers, decides which are dead or done, and keeps the requests on those that remain.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/cluster/cluster_metrics.h"
#include "coordinator/cluster/membership.h"
#include "coordinator/cluster/options.h"
#include "frontend/requests/request_table.h"

namespace conclave::coordinator {

// Workers' deadlines are counted in ticks, so a coordinator that was itself held up blames nobody.
inline constexpr std::chrono::milliseconds kTickPeriod{250};

// Used on the event loop only.
class ClusterKeeper {
 public:
  // All arguments must outlive the keeper.
  ClusterKeeper(const CoordinatorOptions& options, int model_max_positions, Membership& membership,
                frontend::RequestTable& requests, ClusterMetrics& metrics);

  // See Membership::Join. From then on the link's messages and its end are reported, until the
  // keeper closes it.
  absl::StatusOr<int> OnWorkerJoined(const control::Hello& hello, WorkerLink& link);
  void OnWorkerMessage(int rank, const control::WorkerMessage& message);
  void OnWorkerDisconnected(int rank);

  // Called once in each kTickPeriod.
  void Tick();
  // Open requests go on, and are still recovered.
  void RefuseNewRequests();
  // Fails every request, now and from now on.
  void Shutdown();

  // OK when requests can be served, and otherwise why not.
  absl::Status Health() const;
  // The same, but a request that comes during a recovery may wait for it.
  absl::Status Admission() const;
  // Called after anything that may have changed Health().
  void set_health_listener(std::function<void()> listener) {
    health_listener_ = std::move(listener);
  }

 private:
  struct RankWatch {
    std::chrono::milliseconds silent_for{};
    std::chrono::milliseconds draining_for{};
    bool cut_off = false;
    // Of a vacant rank whose worker may still be running.
    std::optional<int> lost_pid;
    std::chrono::milliseconds lost_for{};
  };

  // What has been seen, logged and counted of a group.
  struct GroupRecord {
    std::chrono::milliseconds stuck_for{};
    uint64_t epoch = 0;
    bool ready = false;
    std::optional<frontend::Clock::time_point> paused_at;
    bool faulted = false;  // since it was last ready
  };

  void OnInterrupted(int rank, const control::Interrupted& interrupted);
  void OnPreloaded(int rank, const control::Preloaded& preloaded);
  void OnReachChanged(int rank);
  void NoticeHoldUp();
  // Whether the coordinator stood still a moment ago, for so long that workers may have hung up.
  bool WasHeldUp();
  // Whether the rank that the worker asks for is still held by an earlier stream of its own.
  bool HoldsItsRank(const control::Hello& hello) const;
  void WatchStart();
  void WatchVacancy(int rank);
  void WatchRank(int rank);
  void WatchGroup(int index);
  bool HasDrained(int rank) const;
  // Records the fault of a worker that cannot go on, and ends its stream with `farewell`.
  void Fail(int rank, std::string_view reason, const absl::Status& farewell);
  void Remove(int rank, RankLoss loss, const absl::Status& farewell);
  void RecordFault(int rank, std::string_view what);
  void FailStart() const;
  void OnMembershipChanged();
  void RecordGroup(int index);
  void AnnounceStart() const;
  void AnnounceContext();

  const CoordinatorOptions& options_;
  Membership& membership_;
  frontend::RequestTable& requests_;
  ClusterMetrics& metrics_;

  std::vector<RankWatch> ranks_;
  std::vector<GroupRecord> groups_;
  // Runs from the first worker that an earlier coordinator left, until the start.
  std::optional<std::chrono::milliseconds> returning_for_;
  // Runs while some group is ready, until the start.
  std::chrono::milliseconds ready_for_{};
  std::optional<frontend::Clock::time_point> last_awake_;
  frontend::Clock::duration held_up_for_{};  // in all
  // What is left of the time in which workers may return after a hold-up.
  std::chrono::milliseconds time_to_return_{};
  int announced_context_;
  std::string last_fault_;
  bool announced_ = false;
  bool refusing_ = false;
  bool shut_down_ = false;
  std::function<void()> health_listener_;
};

}  // namespace conclave::coordinator
