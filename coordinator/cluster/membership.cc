#include "coordinator/cluster/membership.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::coordinator {
namespace {

constexpr int kLongestRest = 20;

bool IsReady(const Group& group) { return group.phase() == Group::Phase::kReady; }

}  // namespace

absl::Status LostRank(uint64_t epoch, std::string_view how) {
  return absl::AbortedError(fmt::format(
      "the worker is from epoch {}, in which it lost its rank because {}; it must join anew", epoch,
      how));
}

Membership::Membership(const model::ModelDescription& model, control::EngineSettings settings,
                       control::Deadlines deadlines, int rank_count, uint64_t incarnation,
                       std::vector<std::string> vocabulary)
    : settings_(std::move(settings)),
      deadlines_(std::move(deadlines)),
      vocabulary_(std::move(vocabulary)),
      epochs_{.incarnation = incarnation},
      rests_(rank_count / group_size()),
      max_model_len_(settings_.max_model_len() > 0 ? settings_.max_model_len()
                                                   : model.max_positions) {
  while (groups_.size() < rests_.size()) groups_.emplace_back(model, group_size(), epochs_);
}

absl::Status Membership::Admit(const control::Hello& hello) const {
  if (hello.protocol_version() != control::PROTOCOL_VERSION) {
    return FailedPrecondition("the worker speaks protocol {} and the coordinator {}",
                              hello.protocol_version(), int{control::PROTOCOL_VERSION});
  }
  if (hello.has_last_epoch() && hello.last_epoch().incarnation() == epochs_.incarnation) {
    return LostRank(hello.last_epoch().number(), "its stream broke");
  }
  for (int rank = 0; rank < rank_count(); ++rank) {
    const Group::Seat& held = seat(rank);
    if (held.link == nullptr || held.hello.device() == hello.device()) continue;
    return FailedPrecondition("the worker's device is {} and the cluster's is {}",
                              Printable(hello.device()), Printable(held.hello.device()));
  }
  return absl::OkStatus();
}

std::optional<int> Membership::ChooseRank(const control::Hello& hello) const {
  const auto vacant = [&](int rank) {
    return rank >= 0 && rank < rank_count() && seat(rank).link == nullptr;
  };
  if (hello.has_preferred_rank() && vacant(hello.preferred_rank())) return hello.preferred_rank();

  // A host within one group exchanges less over the network, and its death spares the other groups.
  std::vector<std::set<std::string_view>> hosts(groups_.size());
  for (int rank = 0; rank < rank_count(); ++rank) {
    if (!vacant(rank)) hosts[GroupIndex(rank)].insert(seat(rank).hello.host());
  }
  const auto cost = [&](int rank) {
    const std::set<std::string_view>& present = hosts[GroupIndex(rank)];
    return present.contains(hello.host()) ? 0 : 1 + present.size();
  };
  std::optional<int> best;
  for (int rank = 0; rank < rank_count(); ++rank) {
    if (vacant(rank) && !seat(rank).awaited && (!best || cost(rank) < cost(*best))) best = rank;
  }
  return best;
}

absl::StatusOr<int> Membership::Join(const control::Hello& hello, WorkerLink& link) {
  RETURN_IF_ERROR(Admit(hello));
  const std::optional<int> chosen = ChooseRank(hello);
  if (!chosen) return ResourceExhausted("all {} ranks are taken", rank_count());
  const int rank = *chosen;

  control::CoordinatorMessage message;
  control::Welcome& welcome = *message.mutable_welcome();
  welcome.set_rank(rank);
  *welcome.mutable_settings() = settings_;
  *welcome.mutable_deadlines() = deadlines_;
  welcome.mutable_vocabulary()->Add(vocabulary_.begin(), vocabulary_.end());
  *welcome.mutable_home() = MutableGroupOf(rank).Occupy(SeatIndex(rank), hello, link);
  link.Send(std::move(message));
  return rank;
}

void Membership::Leave(int rank, bool awaited) {
  MutableGroupOf(rank).Vacate(SeatIndex(rank));
  if (awaited) MutableGroupOf(rank).Await(SeatIndex(rank));
  Reconcile(MutableGroupOf(rank));
}

void Membership::StopAwaiting() {
  for (Group& each : groups_) {
    each.StopAwaiting();
    Reconcile(each);
  }
}

absl::Status Membership::OnPrepared(int rank, const control::Prepared& prepared) {
  // One that began to load before the context was settled has not been told the length.
  if (started_ && prepared.kv_cache_tokens() < settings_.max_model_len()) {
    return FailedPrecondition("its KV cache holds {} tokens, and the cluster's context is {}",
                              prepared.kv_cache_tokens(), max_model_len_);
  }
  MutableGroupOf(rank).OnPrepared(SeatIndex(rank), prepared);
  if (started_) FitContextToCaches();
  Reconcile(MutableGroupOf(rank));
  return absl::OkStatus();
}

bool Membership::OnHeartbeat(int rank, const control::Heartbeat& heartbeat) {
  if (!MutableGroupOf(rank).OnHeartbeat(SeatIndex(rank), heartbeat)) return false;
  Reconcile(MutableGroupOf(rank));
  return true;
}

void Membership::OnDraining(int rank) {
  MutableGroupOf(rank).OnDraining(SeatIndex(rank));
  Reconcile(MutableGroupOf(rank));
}

void Membership::OnLoaded(int rank, const control::Loaded& loaded) {
  MutableGroupOf(rank).OnLoaded(SeatIndex(rank), loaded);
}

void Membership::OnReady(int rank, const control::Ready& ready) {
  MutableGroupOf(rank).OnReady(SeatIndex(rank), ready);
  StartIfReady();
  // A drain may have been waiting for this epoch.
  if (IsReady(GroupOf(rank))) Reconcile(MutableGroupOf(rank));
}

bool Membership::OnPreloaded(int rank, const control::Preloaded& preloaded) {
  if (!MutableGroupOf(rank).OnPreloaded(SeatIndex(rank), preloaded)) return false;
  Reconcile(MutableGroupOf(rank));
  return true;
}

bool Membership::OnInterrupted(int rank, const control::Interrupted& interrupted) {
  if (!MutableGroupOf(rank).OnInterrupted(SeatIndex(rank), interrupted)) return false;
  rests_[GroupIndex(rank)] = std::min(GroupOf(rank).failed_epochs(), kLongestRest);
  return true;
}

void Membership::OnLoad(int rank, const control::Load& load) {
  MutableGroupOf(rank).OnLoad(SeatIndex(rank), load);
}

void Membership::ResumeGroups() {
  for (int index = 0; index < group_count(); ++index) {
    if (groups_[index].phase() != Group::Phase::kWaiting) continue;
    rests_[index] = std::max(0, rests_[index] - 1);
    if (rests_[index] == 0) Reconcile(groups_[index]);
  }
}

void Membership::StartWithReadyGroups() {
  if (started_ || ready_group_count() == 0) return;
  started_ = true;
  FitContextToCaches();
}

void Membership::StopWaitingForAbsentRanks() {
  waits_for_all_ = false;
  for (Group& each : groups_) Reconcile(each);
  StartIfReady();
}

int Membership::ready_group_count() const {
  return static_cast<int>(std::ranges::count_if(groups_, IsReady));
}

bool Membership::has_vacancy() const {
  for (int rank = 0; rank < rank_count(); ++rank) {
    if (seat(rank).link == nullptr) return true;
  }
  return false;
}

bool Membership::serving() const {
  return started_ && std::ranges::any_of(groups_, [](const Group& each) {
           return IsReady(each) && !each.draining();
         });
}

bool Membership::CanRun(int rank) const { return seat(rank).member && IsReady(GroupOf(rank)); }

std::string Membership::Name(int rank) const {
  const control::Hello& hello = seat(rank).hello;
  return fmt::format("rank {} (host {}, pid {})", rank, Printable(hello.host()), hello.pid());
}

void Membership::Send(int rank, control::CoordinatorMessage message) const {
  seat(rank).link->Send(std::move(message));
}

v1::Cluster Membership::Describe() const {
  v1::Cluster cluster;
  cluster.set_epoch(epochs_.latest);
  cluster.set_max_model_len(max_model_len_);
  cluster.set_serving(serving());
  for (int index = 0; index < group_count(); ++index) {
    v1::Group& out = *cluster.add_groups();
    out.set_group(index);
    out.set_ready(IsReady(groups_[index]));
    out.set_spare_ranks(groups_[index].spare_ranks());
  }
  for (int rank = 0; rank < rank_count(); ++rank) {
    v1::Rank& out = *cluster.add_ranks() = GroupOf(rank).Describe(SeatIndex(rank));
    out.set_rank(rank);
    out.set_group(GroupIndex(rank));
  }
  return cluster;
}

void Membership::StartIfReady() {
  if (!waits_for_all_ || ready_group_count() == group_count()) StartWithReadyGroups();
}

void Membership::FitContextToCaches() {
  int prepared = 0;
  for (int rank = 0; rank < rank_count(); ++rank) {
    if (!seat(rank).prepared) continue;
    ++prepared;
    max_model_len_ = static_cast<int>(std::min<int64_t>(max_model_len_, cache_tokens(rank)));
  }
  // The order in which the first workers come must not decide which of them may join. But a
  // replacement must have room for whatever was accepted before it came.
  if (prepared == rank_count()) settings_.set_max_model_len(max_model_len_);
}

}  // namespace conclave::coordinator
