#include "coordinator/cluster/keeper.h"

#include <utility>

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::coordinator {
namespace {

using std::chrono::milliseconds;

// A group that fails to connect this often at start-up is misconfigured, not unlucky.
constexpr int kMaxFailedFirstEpochs = 3;
// A cluster that was serving need not be complete to serve again. Its workers get this many
// heartbeat timeouts to return.
constexpr int kTimeoutsToReturn = 3;
// Groups that were started together get ready together, and those who wait for /health expect them.
constexpr std::chrono::seconds kWaitForOtherGroups{3};
// Workers hang up on a coordinator that leaves a ping unanswered for twice this long.
constexpr std::chrono::seconds kLongHoldUp{10};
// A worker dials again within a second or two.
constexpr std::chrono::seconds kTimeToReturn{5};
constexpr std::chrono::seconds kTimeUntilGivenUp{10};
constexpr size_t kMaxReasonBytes = 2000;

}  // namespace

ClusterKeeper::ClusterKeeper(const CoordinatorOptions& options, int model_max_positions,
                             Membership& membership, frontend::RequestTable& requests,
                             ClusterMetrics& metrics)
    : options_(options),
      membership_(membership),
      requests_(requests),
      metrics_(metrics),
      ranks_(membership.rank_count()),
      groups_(membership.group_count()),
      announced_context_(model_max_positions) {}

absl::StatusOr<int> ClusterKeeper::OnWorkerJoined(const control::Hello& hello, WorkerLink& link) {
  if (shut_down_) return Health();
  // Any other rank would have other experts.
  if (WasHeldUp() && HoldsItsRank(hello)) return Unavailable("its last stream has not ended yet");
  absl::StatusOr<int> rank = membership_.Join(hello, link);
  if (rank.ok()) {
    const LogScope scope({.rank = *rank});
    spdlog::info("{} joined", membership_.Name(*rank));
    ranks_[*rank] = {};
    for (RankWatch& watch : ranks_) {
      if (watch.lost_pid == hello.pid()) watch.lost_pid.reset();
    }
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
      return requests_.OnReport(rank, message.report(), frontend::Clock::now());
    case control::WorkerMessage::kCacheNews:
      return requests_.OnCacheNews(rank, message.cache_news());
    case control::WorkerMessage::kHeartbeat:
      metrics_.OnSteps(rank, message.heartbeat().statistics(), frontend::Clock::now());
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
    case control::WorkerMessage::kPreloaded:
      OnPreloaded(rank, message.preloaded());
      break;
    case control::WorkerMessage::kHello:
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
  if (WasHeldUp()) {
    time_to_return_ -= kTickPeriod;
    if (!WasHeldUp()) membership_.StopAwaiting();
  }
  for (int rank = 0; rank < membership_.rank_count(); ++rank) {
    membership_.seat(rank).link != nullptr ? WatchRank(rank) : WatchVacancy(rank);
  }
  for (int index = 0; index < membership_.group_count(); ++index) WatchGroup(index);
  if (!membership_.started()) WatchStart();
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
  if (!membership_.serving())
    return Unavailable("no expert-parallel group is ready: {}", last_fault_);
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

void ClusterKeeper::OnPreloaded(int rank, const control::Preloaded& preloaded) {
  if (!membership_.OnPreloaded(rank, preloaded) || preloaded.failure().empty()) return;
  const LogScope scope({.rank = rank});
  spdlog::warn("{} cannot load a draining rank's experts: {}", membership_.Name(rank),
               Printable(preloaded.failure(), kMaxReasonBytes));
}

void ClusterKeeper::OnReachChanged(int rank) {
  const auto& unreachable = membership_.seat(rank).heartbeat.unreachable();
  if (unreachable.empty()) return;
  const LogScope scope({.rank = rank});
  spdlog::warn("{} cannot reach its peers at {}", membership_.Name(rank),
               Printable(fmt::to_string(fmt::join(unreachable, ", "))));
}

void ClusterKeeper::NoticeHoldUp() {
  const frontend::Clock::time_point now = frontend::Clock::now();
  const auto gap = now - std::exchange(last_awake_, now).value_or(now);
  if (gap < kLongHoldUp) return;
  spdlog::warn("the coordinator was held up for {} s; workers that hung up may return",
               gap / std::chrono::seconds(1));
  held_up_for_ += gap;
  time_to_return_ = kTimeToReturn;
}

bool ClusterKeeper::WasHeldUp() {
  // After a hold-up, any event may come before the next tick.
  NoticeHoldUp();
  return time_to_return_.count() > 0;
}

bool ClusterKeeper::HoldsItsRank(const control::Hello& hello) const {
  const int rank = hello.preferred_rank();
  if (!hello.has_preferred_rank() || rank < 0 || rank >= membership_.rank_count()) return false;
  const Group::Seat& seat = membership_.seat(rank);
  return seat.link != nullptr && seat.hello.pid() == hello.pid() &&
         seat.hello.host() == hello.host();
}

void ClusterKeeper::WatchStart() {
  if (returning_for_) {
    *returning_for_ += kTickPeriod;
    if (returning_for_->count() > kTimeoutsToReturn * options_.deadlines.heartbeat_timeout_ms()) {
      membership_.StopWaitingForAbsentRanks();
    }
  }
  ready_for_ = membership_.ready_group_count() > 0 ? ready_for_ + kTickPeriod : milliseconds(0);
  // Whoever started all the workers is told if one fails, so with all of them here the wait ends.
  const bool start_is_near = options_.hooks.on_start_failure && !membership_.has_vacancy();
  if (ready_for_ >= kWaitForOtherGroups && !start_is_near) membership_.StartWithReadyGroups();
}

// The worker may be spared because it is busy, so it is given up again and again.
void ClusterKeeper::WatchVacancy(int rank) {
  RankWatch& watch = ranks_[rank];
  if (!watch.lost_pid || !options_.hooks.on_worker_lost) return;
  watch.lost_for += kTickPeriod;
  if (watch.lost_for < kTimeUntilGivenUp) return;
  watch.lost_for = {};
  options_.hooks.on_worker_lost(*watch.lost_pid);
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
  const Group& group = membership_.GroupOf(rank);
  if (membership_.seat(rank).member) {
    return group.draining() && !requests_.HasAnyIn(membership_.GroupIndex(rank));
  }
  // Until the group is ready without it, it may yet be needed.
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
  const bool excused = loss == RankLoss::kDisconnected && WasHeldUp();
  const bool died_at_work = seat.member && loss != RankLoss::kDrained && !excused;
  const bool awaited = excused && !seat.draining;
  seat.link->Close(farewell);
  metrics_.OnRankLost(rank, loss);
  requests_.OnRankLost(rank, died_at_work);
  membership_.Leave(rank, awaited);
  // One that failed or drained exits by itself. One that hung up is dead, or else dials again.
  if (loss == RankLoss::kDisconnected || loss == RankLoss::kSilent) ranks_[rank].lost_pid = pid;
  if (loss == RankLoss::kSilent && options_.hooks.on_worker_lost)
    options_.hooks.on_worker_lost(pid);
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
  if (membership_.started()) AnnounceContext();
  if (membership_.started() && !std::exchange(announced_, true)) AnnounceStart();
  // A hold-up does not count against the time that a request may wait for a recovery.
  NoticeHoldUp();
  requests_.Reassign(frontend::Clock::now() - held_up_for_, last_fault_);
  if (health_listener_) health_listener_();
}

void ClusterKeeper::RecordGroup(int index) {
  const Group& group = membership_.group(index);
  GroupRecord& record = groups_[index];
  if (std::exchange(record.epoch, group.epoch()) != group.epoch()) metrics_.OnEpoch(index);
  const bool ready = group.phase() == Group::Phase::kReady;
  if (std::exchange(record.ready, ready) == ready) return;
  if (!ready) {
    record.paused_at = frontend::Clock::now();
    return;
  }
  spdlog::info("group {} is ready in epoch {}, with {} of {} ranks", index, group.epoch(),
               group.member_count(), options_.engine.expert_parallel_size());
  const bool faulted = std::exchange(record.faulted, false);
  if (record.paused_at)
    metrics_.OnResumed(index, frontend::Clock::now() - *record.paused_at, faulted);
}

void ClusterKeeper::AnnounceContext() {
  const int context = membership_.max_model_len();
  if (options_.engine.max_model_len() > 0 || context >= announced_context_) return;
  spdlog::warn("the KV cache limits the context to {} of {} {} tokens", context,
               announced_ ? "the former" : "the model's", announced_context_);
  announced_context_ = context;
}

void ClusterKeeper::AnnounceStart() const {
  if (membership_.ready_group_count() < membership_.group_count()) {
    spdlog::warn("starting with {} of {} groups; the others serve once they are ready",
                 membership_.ready_group_count(), membership_.group_count());
  }
  const std::string grpc = options_.front_end.grpc.disabled
                               ? "without gRPC"
                               : "and gRPC at " + Printable(options_.front_end.grpc.ToString());
  spdlog::info("serving {} at {}://{}, {}", Printable(options_.front_end.model_names.front()),
               options_.front_end.ports.tls ? "https" : "http",
               Printable(options_.front_end.http.ToString()), grpc);
  if (options_.hooks.on_started) options_.hooks.on_started();
}

}  // namespace conclave::coordinator
