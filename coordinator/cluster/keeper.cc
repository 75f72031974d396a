#include "coordinator/cluster/keeper.h"

#include <utility>

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave {
namespace {

using std::chrono::milliseconds;

// A group that fails to connect this often at start-up is misconfigured, not unlucky.
constexpr int kMaxFailedFirstEpochs = 3;
// A cluster that was serving need not be complete to serve again. Its workers get this many
// heartbeat timeouts to return.
constexpr int kTimeoutsToReturn = 3;
constexpr size_t kMaxReasonBytes = 2000;

}  // namespace

ClusterKeeper::ClusterKeeper(const CoordinatorOptions& options, int model_max_positions,
                             Membership& membership, RequestTable& requests,
                             ClusterMetrics& metrics)
    : options_(options),
      model_max_positions_(model_max_positions),
      membership_(membership),
      requests_(requests),
      metrics_(metrics),
      ranks_(membership.rank_count()),
      groups_(membership.group_count()) {}

absl::StatusOr<int> ClusterKeeper::OnWorkerJoined(const control::Hello& hello, WorkerLink& link) {
  if (shut_down_) return Health();
  absl::StatusOr<int> rank = membership_.Join(hello, link);
  if (rank.ok()) {
    const LogScope scope({.rank = *rank});
    spdlog::info("{} joined", membership_.Name(*rank));
    ranks_[*rank] = {};
    if (hello.has_last_epoch() && !returning_for_) returning_for_.emplace();
  } else if (!absl::IsResourceExhausted(rank.status())) {  // a spare worker keeps asking
    spdlog::warn("turned away a worker on {}: {}", Printable(hello.host()), Message(rank.status()));
  }
  return rank;
}

void ClusterKeeper::OnWorkerMessage(int rank, const control::WorkerMessage& message) {
  ranks_[rank].silent_for = {};
  switch (message.kind_case()) {
    case control::WorkerMessage::kReport:
      membership_.OnLoad(rank, message.report().load());
      return requests_.OnReport(message.report(), Clock::now());
    case control::WorkerMessage::kHeartbeat:
      metrics_.OnSteps(rank, message.heartbeat().statistics(), Clock::now());
      if (!membership_.OnHeartbeat(rank, message.heartbeat())) return;
      OnReachChanged(rank);
      break;
    case control::WorkerMessage::kPrepared:
      if (const absl::Status refusal = membership_.OnPrepared(rank, message.prepared());
          !refusal.ok()) {
        Fail(rank, Message(refusal), refusal);
      }
      break;
    case control::WorkerMessage::kLoaded:
      return membership_.OnLoaded(rank, message.loaded());
    case control::WorkerMessage::kReady:
      membership_.OnReady(rank, message.ready());
      break;
    case control::WorkerMessage::kInterrupted:
      OnInterrupted(rank, message.interrupted());
      break;
    case control::WorkerMessage::kFailed:
      Fail(rank, message.failed().reason(), Cancelled("the worker failed"));
      break;
    case control::WorkerMessage::kDraining: {
      const LogScope scope({.rank = rank});
      last_fault_ = fmt::format("{} is draining", membership_.Name(rank));
      spdlog::info("{}", last_fault_);
      membership_.OnDraining(rank);
      break;
    }
    case control::WorkerMessage::kHello:
    case control::WorkerMessage::kPreloaded:
    case control::WorkerMessage::KIND_NOT_SET:  // from a newer worker
      return;
  }
  OnMembershipChanged();
}

void ClusterKeeper::OnWorkerDisconnected(int rank) {
  RecordFault(rank, "was lost");
  Remove(rank, RankLoss::kDisconnected, Cancelled("the worker left"));
  OnMembershipChanged();
}

void ClusterKeeper::Tick() {
  if (shut_down_) return;
  for (int rank = 0; rank < membership_.rank_count(); ++rank) {
    if (membership_.seat(rank).link != nullptr) WatchRank(rank);
  }
  for (int index = 0; index < membership_.group_count(); ++index) WatchGroup(index);
  if (returning_for_ && !membership_.started()) {
    *returning_for_ += kTickPeriod;
    if (returning_for_->count() > kTimeoutsToReturn * options_.deadlines.heartbeat_timeout_ms()) {
      membership_.StopWaitingForAbsentRanks();
    }
  }
  membership_.ResumeGroups();
  OnMembershipChanged();
}

void ClusterKeeper::RefuseNewRequests() {
  refusing_ = true;
  OnMembershipChanged();
}

void ClusterKeeper::Shutdown() {
  refusing_ = shut_down_ = true;
  requests_.FailAll(Health());
  OnMembershipChanged();
}

absl::Status ClusterKeeper::Health() const {
  RETURN_IF_ERROR(Admission());
  if (!membership_.serving()) return Unavailable("no group of ranks is ready: {}", last_fault_);
  return absl::OkStatus();
}

absl::Status ClusterKeeper::Admission() const {
  if (refusing_) return Unavailable("the server is shutting down");
  if (!membership_.started()) return Unavailable("the server is starting: not all ranks are ready");
  return absl::OkStatus();
}

void ClusterKeeper::OnInterrupted(int rank, const control::Interrupted& interrupted) {
  if (!membership_.OnInterrupted(rank, interrupted)) return;
  RecordFault(rank, fmt::format("{}: {}",
                                interrupted.cannot_adopt() ? "cannot load a lost rank's experts"
                                                           : "lost its group",
                                Printable(interrupted.reason(), kMaxReasonBytes)));
  if (membership_.GroupOf(rank).failed_epochs() >= kMaxFailedFirstEpochs) FailStart();
}

void ClusterKeeper::OnReachChanged(int rank) {
  const auto& unreachable = membership_.seat(rank).heartbeat.unreachable();
  if (unreachable.empty()) return;
  const LogScope scope({.rank = rank});
  spdlog::warn("{} cannot reach its peers at {}", membership_.Name(rank),
               Printable(fmt::to_string(fmt::join(unreachable, ", "))));
}

void ClusterKeeper::WatchRank(int rank) {
  RankWatch& watch = ranks_[rank];
  const milliseconds limit(options_.deadlines.heartbeat_timeout_ms());
  watch.silent_for += kTickPeriod;
  if (watch.silent_for > limit) {
    const std::string silence = fmt::format("it sent no heartbeat for {} ms", limit.count());
    RecordFault(rank, "was lost: " + silence);
    return Remove(rank, RankLoss::kSilent, LostRank(membership_.GroupOf(rank).epoch(), silence));
  }
  if (!membership_.seat(rank).draining) return;
  watch.draining_for += kTickPeriod;
  if (!HasDrained(rank)) return;
  const LogScope scope({.rank = rank});
  spdlog::info("{} has drained", membership_.Name(rank));
  Remove(rank, RankLoss::kDrained, absl::OkStatus());
}

// A GPU that has hung looks like those that wait for it. Ending the epoch releases them all, and
// the worker whose GPU then stays stuck reports itself.
void ClusterKeeper::WatchGroup(int index) {
  GroupRecord& record = groups_[index];
  const Group& group = membership_.group(index);
  // A rank that is alone waits for nobody, and so needs no help.
  const bool stuck = group.member_count() > 1 && group.IsStuck();
  record.stuck_for = stuck ? record.stuck_for + kTickPeriod : milliseconds(0);
  if (!stuck || record.stuck_for.count() < options_.deadlines.stall_timeout_ms()) return;
  last_fault_ = fmt::format("no GPU of group {} has made progress for {} ms", index,
                            record.stuck_for.count());
  spdlog::warn("{}; ending its epoch, to find the one that has hung", last_fault_);
  record.faulted = true;
  membership_.Interrupt(index);
}

bool ClusterKeeper::HasDrained(int rank) const {
  if (ranks_[rank].draining_for.count() >= options_.deadlines.drain_timeout_ms()) return true;
  if (membership_.seat(rank).member) return !requests_.HasAnyIn(membership_.GroupIndex(rank));
  // Until the group is ready without it, it may yet be needed.
  const Group& group = membership_.GroupOf(rank);
  return group.phase() == Group::Phase::kReady || group.member_count() == 0;
}

void ClusterKeeper::Fail(int rank, std::string_view reason, const absl::Status& farewell) {
  RecordFault(rank, "failed: " + Printable(reason, kMaxReasonBytes));
  FailStart();
  Remove(rank, RankLoss::kFailed, farewell);
}

void ClusterKeeper::Remove(int rank, RankLoss loss, const absl::Status& farewell) {
  const Group::Seat& seat = membership_.seat(rank);
  const int pid = seat.hello.pid();
  const bool died_at_work = seat.member && loss != RankLoss::kDrained;
  seat.link->Close(farewell);
  metrics_.OnRankLost(rank, loss);
  requests_.OnRankLost(rank, died_at_work);
  membership_.Leave(rank);
  // One that failed or drained exits by itself.
  const bool vanished = loss == RankLoss::kDisconnected || loss == RankLoss::kSilent;
  if (vanished && options_.hooks.on_worker_lost) options_.hooks.on_worker_lost(pid);
}

void ClusterKeeper::RecordFault(int rank, std::string_view what) {
  last_fault_ = fmt::format("{} {}", membership_.Name(rank), what);
  GroupRecord& record = groups_[membership_.GroupIndex(rank)];
  record.faulted |= membership_.seat(rank).member;
  const LogScope scope({.rank = rank});
  if (!shut_down_) spdlog::warn("{}", last_fault_);
}

void ClusterKeeper::FailStart() const {
  if (membership_.started() || !options_.hooks.on_start_failure) return;
  options_.hooks.on_start_failure(FailedPrecondition("{}", last_fault_));
}

void ClusterKeeper::OnMembershipChanged() {
  for (int rank = 0; rank < membership_.rank_count(); ++rank) {
    const bool cut_off = membership_.IsCutOff(rank);
    if (std::exchange(ranks_[rank].cut_off, cut_off) || !cut_off) continue;
    RecordFault(rank, "is cut off from its peers");
    GroupRecord& record = groups_[membership_.GroupIndex(rank)];
    record.faulted |= membership_.GroupOf(rank).phase() != Group::Phase::kReady;
    metrics_.OnRankLost(rank, RankLoss::kUnreachable);
  }
  for (int index = 0; index < membership_.group_count(); ++index) RecordGroup(index);
  if (membership_.started() && !std::exchange(announced_, true)) AnnounceStart();
  requests_.Reassign(Clock::now(), last_fault_);
  if (health_listener_) health_listener_();
}

void ClusterKeeper::RecordGroup(int index) {
  const Group& group = membership_.group(index);
  GroupRecord& record = groups_[index];
  if (std::exchange(record.epoch, group.epoch()) != group.epoch()) metrics_.OnEpoch(index);
  const bool ready = group.phase() == Group::Phase::kReady;
  if (std::exchange(record.ready, ready) == ready) return;
  if (!ready) {
    record.paused_at = Clock::now();
    return;
  }
  spdlog::info("group {} is ready in epoch {}, with {} of {} ranks", index, group.epoch(),
               group.member_count(), options_.engine.expert_parallel_size());
  const bool faulted = std::exchange(record.faulted, false);
  if (record.paused_at) metrics_.OnResumed(index, Clock::now() - *record.paused_at, faulted);
}

void ClusterKeeper::AnnounceStart() const {
  if (options_.engine.max_model_len() == 0 && membership_.max_model_len() < model_max_positions_) {
    spdlog::warn("the cache limits the context to {} of the model's {} tokens",
                 membership_.max_model_len(), model_max_positions_);
  }
  const std::string grpc = options_.grpc.disabled
                               ? "without gRPC"
                               : "and gRPC at " + Printable(options_.grpc.ToString());
  spdlog::info("serving {} at {}://{}, {}", Printable(options_.model_names.front()),
               options_.front.tls ? "https" : "http", Printable(options_.http.ToString()), grpc);
  if (options_.hooks.on_started) options_.hooks.on_started();
}

}  // namespace conclave
