// The workers that hold one copy of the experts, and their epochs. It touches no socket or clock.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/status.h>

#include "conclave/control/control.pb.h"
#include "coordinator/cluster/placement.h"
#include "coordinator/cluster/roster.h"

namespace conclave::coordinator {

// The coordinator's end of one worker's stream. Neither call runs anything of the coordinator's
// before it returns.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  virtual void Send(control::CoordinatorMessage message) = 0;
  // Ends the stream. Nothing more is heard of it, not even that it has ended.
  virtual void Close(const absl::Status& reason) = 0;
};

// Numbers the epochs of all groups.
struct EpochCounter {
  uint64_t incarnation = 0;
  uint64_t latest = 0;
};

// Start-up, a death, a rejoin, a drain and a broken link all take one path: Reconcile finds that
// the members should be others, and takes those through Epoch, Loaded, Connect and Ready.
//
// A group that steps only ever pauses to reconnect, unless it has a fault. A newcomer brings its
// own experts, and a draining member stays until the others have preloaded its experts.
class Group {
 public:
  enum class Phase : uint8_t { kWaiting, kLoading, kConnecting, kReady };

  // One rank of the complete group.
  struct Seat {
    WorkerLink* link = nullptr;  // null if it is vacant
    control::Hello hello;
    std::optional<control::Prepared> prepared;
    int spare_ranks = 0;           // as it offered, or fewer after it has failed to adopt
    control::Heartbeat heartbeat;  // the latest, without its statistics
    control::Load load;
    bool draining = false;
    bool awaited = false;  // see Await

    // Whether it takes part in the current epoch, or did in one that was interrupted.
    bool member = false;
    Phase phase = Phase::kWaiting;
    control::Loaded loaded;
  };

  // `epochs` must outlive the group.
  Group(const model::ModelDescription& model, int size, EpochCounter& epochs);

  // Seats a worker, and returns its place in the complete group.
  control::Epoch Occupy(int seat, const control::Hello& hello, WorkerLink& link);
  // Call Reconcile next, as after each of the five below.
  void Vacate(int seat);
  // Keeps a vacant seat for a worker that is about to return with its experts. Until it is prepared
  // or StopAwaiting is called, a group that has stopped begins no epoch.
  void Await(int seat) { seats_[seat].awaited = true; }
  void StopAwaiting();
  void OnPrepared(int seat, const control::Prepared& prepared);
  // Returns whether the worker reaches other peers than it did.
  bool OnHeartbeat(int seat, const control::Heartbeat& heartbeat);
  void OnDraining(int seat) { seats_[seat].draining = true; }

  // Begins an epoch if there is none or its members should be others, and suspends whoever is left
  // out. For a drain it asks for a preload first. With `must_be_complete`, no epoch lacks a rank.
  void Reconcile(bool must_be_complete);

  // Messages about an earlier epoch are ignored.
  void OnLoaded(int seat, const control::Loaded& loaded);
  void OnReady(int seat, const control::Ready& ready);
  // Begins the epoch once all of its members hold their experts. Returns false if the message was
  // ignored. After a failure, call Reconcile.
  bool OnPreloaded(int seat, const control::Preloaded& preloaded);
  // Interrupts the group. Returns false if the message was ignored.
  bool OnInterrupted(int seat, const control::Interrupted& interrupted);
  // Suspends the group until the next Reconcile.
  void Interrupt();
  void OnLoad(int seat, const control::Load& load) { seats_[seat].load = load; }

  const Seat& seat(int index) const { return seats_[index]; }
  Phase phase() const { return phase_; }
  uint64_t epoch() const { return epoch_; }
  int member_count() const;
  // Of each member, in the latest epoch.
  int max_step_tokens() const { return max_step_tokens_; }
  // Whether it is ready, but a member waits for its GPU and no member's GPU advances. One that does
  // advance may have a long layer, which the others rightly wait for.
  bool IsStuck() const;
  // How many epochs in a row were interrupted before they were ready.
  int failed_epochs() const { return failed_epochs_; }
  // Whether a member that it cannot do without is draining.
  bool draining() const { return needs_draining_member_; }
  // How many more members it can lose.
  int spare_ranks() const;
  // Whether the seat is left out of the epoch, and has a broken link to another.
  bool IsCutOff(int seat) const;
  // Fills in all but the numbers of the rank and the group.
  v1::Rank Describe(int seat) const;

 private:
  // The next epoch, while its members load their experts.
  struct Handover {
    std::vector<int> members;
    LayerPlacements placement;
    std::vector<int> loading;
  };

  int size() const { return static_cast<int>(seats_.size()); }
  std::vector<int> Members() const;
  std::vector<Volunteer> Volunteers(bool must_be_complete) const;
  std::vector<int> UnreachableFrom(int seat) const;
  bool IsCurrent(int seat, uint64_t epoch) const;
  bool AllMembersAre(Phase phase) const;
  LayerPlacements PlacementFor(const std::vector<int>& members) const;
  void Regroup(const std::vector<int>& members);
  void BeginEpoch(const std::vector<int>& members);
  // To the current members, it calls off a handover.
  void HandOverTo(const std::vector<int>& members);
  void LowerSpareRanks(int seat, int members_wanted);
  void Suspend(Seat& seat);
  void IntroducePeers();

  EpochCounter& epochs_;
  const LayerPlacements home_;
  LayerPlacements placement_;  // by seat, as is `home_`
  std::vector<Seat> seats_;
  Phase phase_ = Phase::kWaiting;
  uint64_t epoch_ = 0;
  int max_step_tokens_ = 0;
  int failed_epochs_ = 0;
  bool needs_draining_member_ = false;
  std::optional<Handover> handover_;
  uint64_t preload_id_ = 0;  // the latest
};

}  // namespace conclave::coordinator
