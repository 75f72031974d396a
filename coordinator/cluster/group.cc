#include "coordinator/cluster/group.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "coordinator/cluster/roster.h"

namespace conclave {

Group::Group(const ModelDescription& model, int size, EpochCounter& epochs)
    : epochs_(epochs), home_(PlaceExpertsEvenly(model, size)), placement_(home_), seats_(size) {}

control::Epoch Group::Occupy(int seat, const control::Hello& hello, WorkerLink& link) {
  seats_[seat] = {.link = &link, .hello = hello};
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

void Group::OnPrepared(int seat, const control::Prepared& prepared) {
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
  std::vector<Volunteer> volunteers;
  std::vector<int> incumbents;
  for (int index = 0; index < size(); ++index) {
    const Seat& seat = seats_[index];
    if (seat.member) incumbents.push_back(index);
    if (!seat.prepared) continue;
    volunteers.push_back({.seat = index,
                          .spare_ranks = must_be_complete ? 0 : seat.spare_ranks,
                          .draining = seat.draining,
                          .incumbent = seat.member,
                          .unreachable = UnreachableFrom(index)});
  }
  const std::vector<int> members = ChooseMembers(volunteers, size());
  if (phase_ != Phase::kWaiting && members == incumbents) return;

  phase_ = Phase::kWaiting;
  for (int index = 0; index < size(); ++index) {
    seats_[index].member = std::ranges::binary_search(members, index);
    if (!seats_[index].member) Suspend(seats_[index]);
  }
  if (!members.empty()) BeginEpoch(members);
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

bool Group::OnInterrupted(int seat, const control::Interrupted& interrupted) {
  if (!IsCurrent(seat, interrupted.epoch())) return false;
  if (interrupted.cannot_adopt()) {
    seats_[seat].spare_ranks = std::max(0, size() - member_count() - 1);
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

bool Group::draining() const {
  return std::ranges::any_of(seats_, [](const Seat& seat) { return seat.member && seat.draining; });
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

void Group::BeginEpoch(const std::vector<int>& members) {
  phase_ = Phase::kLoading;
  epoch_ = ++epochs_.latest;
  placement_ = PlaceOnMembers(home_, placement_, members);
  max_step_tokens_ = std::numeric_limits<int>::max();
  for (const int member : members) {
    max_step_tokens_ = std::min(max_step_tokens_, seats_[member].prepared->max_step_tokens());
  }

  control::CoordinatorMessage message;
  control::Epoch& epoch = *message.mutable_epoch();
  epoch.set_incarnation(epochs_.incarnation);
  epoch.set_number(epoch_);
  epoch.set_group_size(static_cast<int32_t>(members.size()));
  epoch.set_max_step_tokens(max_step_tokens_);
  *epoch.mutable_layers() = placement_;
  for (control::Epoch::LayerPlacement& layer : *epoch.mutable_layers()) {
    for (int32_t& owner : *layer.mutable_owners()) {
      owner = static_cast<int32_t>(std::ranges::lower_bound(members, owner) - members.begin());
    }
  }
  for (const int member : members) {
    seats_[member].phase = Phase::kLoading;
    seats_[member].link->Send(message);
    epoch.set_group_rank(epoch.group_rank() + 1);
  }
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

}  // namespace conclave
