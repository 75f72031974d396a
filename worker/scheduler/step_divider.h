// Divides a step's rows among a rank's sequences. docs/tuning.md has the rules as users see
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "conclave/control/control.pb.h"
#include "worker/scheduler/batch.h"
#include "worker/scheduler/prefill_pace.h"

namespace conclave::worker {

struct SchedulerLimits {
  int max_sequences = 0;
  int max_step_tokens = 0;
  int draft_room = 0;  // how many positions past a sequence's rows drafting writes to
  control::Scheduling scheduling;
  int long_prompt_tokens = 0;  // what counts against max_long_partial_prefills is longer
  int late_reach = 0;          // see model::LateLayers; 0 if every row passes through every layer
  int64_t prefill_work = kUnlimitedWork;
};

// Decoding comes first. A quarter of what is left goes to prompts by seniority, so that each one
// finishes, and the rest to those with the least to compute, so that short ones do not wait.
class StepDivider {
 public:
  // For so many steps, a prompt that only newer sequences keep out lets them finish. Then it
  // preempts them.
  static constexpr int kStepsOfPatience = 64;
  // A sequence that passes another leaves each running one room for this many more tokens, unless
  // it is very short.
  static constexpr int kGrowthTokens = 64;
  // However slow prefill is, it gets this many rows.
  static constexpr int kLeastPrefillRows = 32;

  // Both must outlive the divider.
  StepDivider(Batch& batch, const SchedulerLimits& limits) : batch_(batch), limits_(limits) {}

  // Admits and preempts, gives each running sequence its grant, and reserves the pages for it.
  //
  // `pending_depth` is given if a step is pending, and says how many drafts it makes. Nobody is
  // preempted then: this returns false instead, and the grants are void.
  bool Divide(std::optional<int> pending_depth);
  void OnCommit(int rows);
  // Those that have been committed.
  int64_t steps() const { return steps_; }
  // To be called when the limits change the number of slots.
  void Unsettle() { settled_until_ = 0; }

 private:
  // A sequence with a prompt to compute.
  struct Contender {
    Entry* entry = nullptr;
    int64_t size = 0;  // the tokens that its call will have been given when it is done
  };
  // What one of the two orders may still give away.
  struct Share {
    int rows = 0;
    int64_t work = 0;
    int least_rows = 0;  // these are given whatever their work
    bool by_seniority = false;

    void Spend(int position, int count);
  };
  // What one Divide has found out about admission.
  struct Door {
    bool closed = false;
    int refusals = 0;  // for lack of room in the cache
    bool saw_unready = false;
    // The most senior sequence that lacks room, and whether only newer ones keep it out.
    const Entry* kept_out = nullptr;
    bool held_for_it = false;
  };

  bool is_fcfs() const { return limits_.scheduling.policy() == control::Scheduling::POLICY_FCFS; }
  int free_slots() const;
  bool is_settled() const;

  void GrantDecodes();
  int UsableDrafts(const Entry& entry) const;
  // Replaces the sequence's grant by one of `known` tokens, and its drafts if it catches up.
  // Changes nothing and fails if the cache is full.
  bool Grant(Entry& entry, int known);
  // The same for one that runs, but preempts until it succeeds or is itself preempted.
  void GrantOrPreempt(Entry& entry, int known);
  // If not, the Divide fails.
  bool MayPreempt();
  void Preempt(Entry& entry);

  void GrantPrefills();
  // By seniority.
  std::vector<Contender> FindContenders();
  // Where decoding fills the step, takes drafts and the rows of calls' later choices out of it.
  void LeaveRowsForPrefill();
  void Serve(const std::vector<Contender>& contenders, Share& share);
  // How many more rows the share has for the sequence, which has `computed` tokens.
  int RowsFor(const Entry& entry, int computed, const Share& share) const;
  void ServeRunning(Entry& entry, Share& share);
  void ServeWaiting(Entry& entry, Share& share);

  bool MayTakeSlot(const Entry& entry, const Share& share) const;
  // Whether the limits let it begin a prompt that this step will not finish.
  bool MayBeginInPart(const Entry& entry) const;
  // A running sequence that shares the entry's first `length` tokens, and has yet to commit some.
  // With `is_pending`, only one whose pending step has the last of them.
  Entry* FindForerunner(const Entry& entry, int length, bool is_pending = false) const;
  // Preempts whom the entry, which has claimed its prefix, needs to and may.
  bool MakeRoom(Entry& entry, bool finishes_prefill);
  // Whom the most senior prompt that lacks room preempts, once its patience is over.
  std::optional<std::vector<Entry*>> ClaimBySeniority(Entry& entry, Batch::Lack lack);

  Batch& batch_;
  const SchedulerLimits& limits_;
  int64_t steps_ = 0;
  // The queue need not be looked at before this step, while the batch has had so many changes.
  int64_t settled_until_ = 0;
  uint64_t settled_changes_ = 0;
  int64_t waste_allowed_ = 0;  // in committed rows, and negative while they have yet to pay for it
  // The two orders take turns at the last free slot.
  bool seniority_went_last_ = false;

  // Of the latest Divide.
  std::optional<int> pending_depth_;
  bool needs_commit_ = false;
  int rows_left_ = 0;
  Door door_;
};

}  // namespace conclave::worker
