// The workers that hold one copy of the experts, and their epochs. It touches no socket or clock.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/status.h>

#include "conclave/control/control.pb.h"
#include "coordinator/cluster/placement.h"

namespace conclave {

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

    // Whether it takes part in the current epoch, or did in one that was interrupted.
    bool member = false;
    Phase phase = Phase::kWaiting;
    control::Loaded loaded;
  };

  // `epochs` must outlive the group.
  Group(const ModelDescription& model, int size, EpochCounter& epochs);

  // Seats a worker, and returns its place in the complete group.
  control::Epoch Occupy(int seat, const control::Hello& hello, WorkerLink& link);
  // Call Reconcile next, as after each of the three below.
  void Vacate(int seat);
  void OnPrepared(int seat, const control::Prepared& prepared);
  // Returns whether the worker reaches other peers than it did.
  bool OnHeartbeat(int seat, const control::Heartbeat& heartbeat);
  void OnDraining(int seat) { seats_[seat].draining = true; }

  // Begins an epoch if there is none or its members should be others, and suspends whoever is left
  // out. With `must_be_complete`, no epoch lacks a rank.
  void Reconcile(bool must_be_complete);

  // Messages about an earlier epoch are ignored.
  void OnLoaded(int seat, const control::Loaded& loaded);
  void OnReady(int seat, const control::Ready& ready);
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
  // Whether a member is draining, which it is only if the group cannot do without it.
  bool draining() const;
  // How many more members it can lose.
  int spare_ranks() const;
  // Whether the seat is left out of the epoch, and has a broken link to another.
  bool IsCutOff(int seat) const;
  // Fills in all but the numbers of the rank and the group.
  v1::Rank Describe(int seat) const;

 private:
  int size() const { return static_cast<int>(seats_.size()); }
  std::vector<int> UnreachableFrom(int seat) const;
  bool IsCurrent(int seat, uint64_t epoch) const;
  bool AllMembersAre(Phase phase) const;
  void BeginEpoch(const std::vector<int>& members);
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
};

}  // namespace conclave
