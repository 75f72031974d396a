#include "coordinator/cluster/group.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace conclave::coordinator {
namespace {

// For the first of `members`, who are numbered anew from 0.
control::Epoch EpochOf(const std::vector<int>& members, const LayerPlacements& by_seat) {
  control::Epoch epoch;
  epoch.set_group_size(static_cast<int32_t>(members.size()));
  *epoch.mutable_layers() = by_seat;
  for (control::Epoch::LayerPlacement& layer : *epoch.mutable_layers()) {
    for (int32_t& owner : *layer.mutable_owners()) {
      owner = static_cast<int32_t>(std::ranges::lower_bound(members, owner) - members.begin());
    }
  }
  return epoch;
}

}  // namespace

Group::Group(const model::ModelDescription& model, int size, EpochCounter& epochs)
    : epochs_(epochs), home_(PlaceExpertsEvenly(model, size)), placement_(home_), seats_(size) {}

control::Epoch Group::Occupy(int seat, const control::Hello& hello, WorkerLink& link) {
  seats_[seat] = {.link = &link, .hello = hello, .awaited = seats_[seat].awaited};
  control::Epoch home;
  home.set_group_rank(seat);
  home.set_group_size(size());
  *home.mutable_layers() = home_;
  return home;
}

void Group::Vacate(int seat) {
  if (seats_[seat].member) phase_ = Phase::kWaiting;
  seats_[seat] = {};
  ReturnAdopted(seat, home_, placement_);
  IntroducePeers();
}

void Group::StopAwaiting() {
  for (Seat& seat : seats_) seat.awaited = false;
}

void Group::OnPrepared(int seat, const control::Prepared& prepared) {
  seats_[seat].awaited = false;
  seats_[seat].prepared = prepared;
  seats_[seat].spare_ranks = prepared.spare_ranks();
  seats_[seat].loaded.set_expert_bytes(prepared.expert_bytes());
}

bool Group::OnHeartbeat(int seat, const control::Heartbeat& heartbeat) {
  control::Heartbeat& known = seats_[seat].heartbeat;
  known.set_gpu(heartbeat.gpu());
  if (known.probe_address() != heartbeat.probe_address()) {
    known.set_probe_address(heartbeat.probe_address());
    IntroducePeers();
  }
  if (std::ranges::equal(known.unreachable(), heartbeat.unreachable())) return false;
  *known.mutable_unreachable() = heartbeat.unreachable();
  return true;
}

void Group::Reconcile(bool must_be_complete) {
  const std::vector<Volunteer> volunteers = Volunteers(must_be_complete);
  const std::vector<int> chosen = ChooseMembers(volunteers, size());
  needs_draining_member_ =
      std::ranges::any_of(chosen, [&](int seat) { return seats_[seat].draining; });
  if (phase_ == Phase::kWaiting) return Regroup(chosen);
  // A newcomer is taken in first, since the others need not have room for a draining member's
  // experts while they hold the newcomer's.
  const std::vector<int> interim = ChooseInterim(volunteers, chosen, size());
  if (interim != Members()) return Regroup(interim);
  if (phase_ == Phase::kReady) HandOverTo(chosen);
}

void Group::OnLoaded(int seat, const control::Loaded& loaded) {
  if (!IsCurrent(seat, loaded.epoch()) || seats_[seat].phase != Phase::kLoading) return;
  seats_[seat].loaded = loaded;
  seats_[seat].phase = Phase::kConnecting;
  if (!AllMembersAre(Phase::kConnecting)) return;

  phase_ = Phase::kConnecting;
  control::CoordinatorMessage message;
  control::Connect& connect = *message.mutable_connect();
  connect.set_epoch(epoch_);
  connect.set_exchange_rendezvous(
      std::ranges::find_if(seats_, &Seat::member)->loaded.exchange_rendezvous());
  for (const Seat& peer : seats_) {
    if (peer.member) connect.add_rendezvous(peer.loaded.rendezvous());
  }
  for (const Seat& peer : seats_) {
    if (peer.member) peer.link->Send(message);
  }
}

void Group::OnReady(int seat, const control::Ready& ready) {
  if (!IsCurrent(seat, ready.epoch()) || phase_ != Phase::kConnecting) return;
  seats_[seat].phase = Phase::kReady;
  if (!AllMembersAre(Phase::kReady)) return;
  phase_ = Phase::kReady;
  failed_epochs_ = 0;
  if (member_count() < size()) return;
  // What kept a member from adopting, such as a disk's outage, may be over by the next loss.
  for (Seat& member : seats_) member.spare_ranks = member.prepared->spare_ranks();
}

bool Group::OnPreloaded(int seat, const control::Preloaded& preloaded) {
  if (!handover_ || phase_ != Phase::kReady || preloaded.id() != preload_id_ ||
      std::erase(handover_->loading, seat) == 0) {
    return false;
  }
  const std::vector<int> members = handover_->members;
  if (!preloaded.failure().empty()) {
    LowerSpareRanks(seat, static_cast<int>(members.size()));
  } else if (handover_->loading.empty()) {
    Regroup(members);
  }
  return true;
}

bool Group::OnInterrupted(int seat, const control::Interrupted& interrupted) {
  if (!IsCurrent(seat, interrupted.epoch())) return false;
  if (interrupted.cannot_adopt()) {
    LowerSpareRanks(seat, member_count());
    ReturnAdopted(seat, home_, placement_);
  }
  Interrupt();
  return true;
}

void Group::Interrupt() {
  if (std::exchange(phase_, Phase::kWaiting) != Phase::kReady) ++failed_epochs_;
  for (Seat& seat : seats_) Suspend(seat);
}

bool Group::IsStuck() const {
  const auto some_member_is = [&](control::GpuActivity activity) {
    return std::ranges::any_of(
        seats_, [&](const Seat& seat) { return seat.member && seat.heartbeat.gpu() == activity; });
  };
  return phase_ == Phase::kReady && some_member_is(control::GPU_ACTIVITY_STUCK) &&
         !some_member_is(control::GPU_ACTIVITY_ADVANCING);
}

int Group::member_count() const {
  return static_cast<int>(std::ranges::count_if(seats_, &Seat::member));
}

int Group::spare_ranks() const {
  int most_lost = size() - 1;
  for (const Seat& seat : seats_) {
    if (seat.member) most_lost = std::min(most_lost, seat.spare_ranks);
  }
  return std::max(0, most_lost - (size() - member_count()));
}

bool Group::IsCutOff(int seat) const {
  if (seats_[seat].member) return false;
  for (int peer = 0; peer < size(); ++peer) {
    const std::vector<int> unreachable = UnreachableFrom(peer);
    if (peer == seat ? !unreachable.empty() : std::ranges::count(unreachable, seat) > 0) {
      return true;
    }
  }
  return false;
}

v1::Rank Group::Describe(int seat) const {
  constexpr std::array kPhaseNames = {"waiting", "loading", "connecting", "ready"};
  const Seat& held = seats_[seat];
  v1::Rank out;
  out.set_state(held.link == nullptr ? "absent"
                : held.draining      ? "draining"
                : !held.prepared     ? "loading"
                : IsCutOff(seat)     ? "unreachable"
                                     : kPhaseNames[static_cast<size_t>(held.phase)]);
  out.set_host(held.hello.host());
  out.set_pid(held.hello.pid());
  out.set_device(held.hello.device());
  out.set_expert_bytes(held.loaded.expert_bytes());
  if (held.prepared) {
    out.set_kv_bytes_per_token(held.prepared->kv_bytes_per_token());
    out.set_kv_cache_tokens(held.prepared->kv_cache_tokens());
  }
  out.set_kv_cache_usage(held.load.cache_usage());
  out.set_running_requests(held.load.running());
  out.set_waiting_requests(held.load.waiting());
  for (const control::Epoch::LayerPlacement& layer : placement_) {
    if (layer.owners().empty()) continue;
    v1::Rank::LayerExperts& experts = *out.add_experts();
    for (int expert = 0; expert < layer.owners_size(); ++expert) {
      if (layer.owners(expert) == seat) experts.add_ids(expert);
    }
  }
  return out;
}

std::vector<int> Group::Members() const {
  std::vector<int> members;
  for (int index = 0; index < size(); ++index) {
    if (seats_[index].member) members.push_back(index);
  }
  return members;
}

std::vector<Volunteer> Group::Volunteers(bool must_be_complete) const {
  std::vector<Volunteer> volunteers;
  if (phase_ == Phase::kWaiting && std::ranges::any_of(seats_, &Seat::awaited)) return volunteers;
  for (int index = 0; index < size(); ++index) {
    const Seat& seat = seats_[index];
    if (!seat.prepared) continue;
    volunteers.push_back({.seat = index,
                          .spare_ranks = must_be_complete ? 0 : seat.spare_ranks,
                          .draining = seat.draining,
                          .incumbent = seat.member,
                          .unreachable = UnreachableFrom(index)});
  }
  return volunteers;
}

std::vector<int> Group::UnreachableFrom(int seat) const {
  std::vector<int> peers;
  for (const std::string& address : seats_[seat].heartbeat.unreachable()) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != seat && seats_[peer].heartbeat.probe_address() == address) peers.push_back(peer);
    }
  }
  return peers;
}

bool Group::IsCurrent(int seat, uint64_t epoch) const {
  return seats_[seat].member && phase_ != Phase::kWaiting && epoch_ == epoch;
}

bool Group::AllMembersAre(Phase phase) const {
  return std::ranges::all_of(seats_,
                             [&](const Seat& seat) { return !seat.member || seat.phase == phase; });
}

LayerPlacements Group::PlacementFor(const std::vector<int>& members) const {
  // Whatever overtakes a handover, its members keep what they have loaded for it.
  const bool builds_on_handover = handover_ && std::ranges::includes(handover_->members, members);
  return PlaceOnMembers(home_, builds_on_handover ? handover_->placement : placement_, members);
}

void Group::Regroup(const std::vector<int>& members) {
  phase_ = Phase::kWaiting;
  for (int index = 0; index < size(); ++index) {
    seats_[index].member = std::ranges::binary_search(members, index);
    if (!seats_[index].member) Suspend(seats_[index]);
  }
  if (!members.empty()) BeginEpoch(members);
  handover_.reset();
}

void Group::BeginEpoch(const std::vector<int>& members) {
  phase_ = Phase::kLoading;
  epoch_ = ++epochs_.latest;
  placement_ = PlacementFor(members);
  max_step_tokens_ = std::numeric_limits<int>::max();
  for (const int member : members) {
    max_step_tokens_ = std::min(max_step_tokens_, seats_[member].prepared->max_step_tokens());
  }

  control::CoordinatorMessage message;
  control::Epoch& epoch = *message.mutable_epoch() = EpochOf(members, placement_);
  epoch.set_incarnation(epochs_.incarnation);
  epoch.set_number(epoch_);
  epoch.set_max_step_tokens(max_step_tokens_);
  for (const int member : members) {
    seats_[member].phase = Phase::kLoading;
    seats_[member].link->Send(message);
    epoch.set_group_rank(epoch.group_rank() + 1);
  }
}

void Group::HandOverTo(const std::vector<int>& members) {
  const std::vector<int> incumbents = Members();
  if (members == (handover_ ? handover_->members : incumbents)) return;
  control::Epoch coming;
  if (members == incumbents) {
    handover_.reset();
  } else {
    handover_ = {.members = members, .placement = PlacementFor(members), .loading = members};
    coming = EpochOf(members, handover_->placement);
  }
  ++preload_id_;
  for (const int seat : incumbents) {
    control::CoordinatorMessage message;
    message.mutable_preload()->set_id(preload_id_);
    if (handover_ && std::ranges::binary_search(members, seat)) {
      *message.mutable_preload()->mutable_coming() = coming;
      coming.set_group_rank(coming.group_rank() + 1);
    }
    seats_[seat].link->Send(std::move(message));
  }
}

void Group::LowerSpareRanks(int seat, int members_wanted) {
  seats_[seat].spare_ranks = std::max(0, size() - members_wanted - 1);
}

void Group::Suspend(Seat& seat) {
  if (std::exchange(seat.phase, Phase::kWaiting) == Phase::kWaiting) return;
  control::CoordinatorMessage message;
  message.mutable_suspend();
  seat.link->Send(std::move(message));
}

void Group::IntroducePeers() {
  for (const Seat& seat : seats_) {
    if (seat.heartbeat.probe_address().empty()) continue;
    control::CoordinatorMessage message;
    control::Peers& peers = *message.mutable_peers();
    for (const Seat& peer : seats_) {
      const std::string& address = peer.heartbeat.probe_address();
      if (&peer != &seat && !address.empty()) peers.add_probe_addresses(address);
    }
    seat.link->Send(std::move(message));
  }
}

}  // namespace conclave::coordinator
