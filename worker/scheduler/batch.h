// One rank's sequences: those that hold a slot and pages, and those that wait for them.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include "conclave/control/control.pb.h"
#include "worker/cache/cache_manager.h"
#include "worker/scheduler/sequence.h"

namespace conclave::worker {

// A sequence, with its standing on the rank.
struct Entry : Sequence {
  // Its rows in a step.
  struct Grant {
    int known = 0;
    int drafted = 0;
    int reserved = 0;  // the tokens that it has pages for
    bool catches_up = false;
    bool may_draft = false;
  };

  explicit Entry(const control::Submit& submit)
      : Sequence(submit), call(submit.call()), priority(submit.priority()) {}

  // False while its guide is busy, or its pages are on their way.
  bool ready() const;
  // These count on the pending step, and on its accepting no draft.
  int computed() const { return cache.computed + pending.known; }
  int known() const { return length() + (pending.catches_up ? 1 : 0); }
  // This gap is all that the scheduler serves.
  int owed() const { return known() - computed(); }
  bool prefilling() const { return owed() > 1; }
  // The tokens that a prefix hit may cover. A row must be computed again if its logits are needed:
  // the last one, and any still unscored.
  int reusable() const { return (next_scored < prompt_length() ? next_scored : length()) - 1; }

  const uint64_t call;
  const int64_t priority;
  Grant grant;  // in the latest plan
  // While a step is being planned: in the one before it, if that has yet to be committed.
  Grant pending;
  bool running = false;
  // While it runs: where the device keeps it, and a number that no other admission has.
  int slot = 0;
  uint64_t admission = 0;
  // Whether the plans so far have given the slot its page tables, tallies and biases.
  bool has_filled_slot = false;
  // If a report has named it since it was admitted, the number of its latest step, from 0.
  std::optional<int64_t> announced_step;
  // While it waits: how many of its tokens the cache seems to have.
  int likely_cached = 0;
  // While it runs: the prompt tokens that its call had been given before it.
  int64_t call_served = 0;
  // The step since which only newer sequences have kept it from the room that it needs.
  std::optional<int64_t> kept_out_since;
};

// A sequence runs if it has a slot, of which there are `slots`, and pages for the tokens that it
// has computed. Every sequence must fit in the cache when it is alone.
class Batch {
 public:
  using Policy = control::Scheduling::Policy;

  struct Call {
    int running = 0;
    int waiting = 0;
    int64_t served = 0;  // the prompt tokens that its admitted choices came to compute
  };
  // Who may be preempted for a sequence, besides those of a worse priority under that policy.
  enum class Claim : bool {
    kOnLargerCalls,  // choices of calls that would still have as many slots as its own
    kOnNewerToo,
  };
  struct Lack {
    int slots = 0;
    int blocks = 0;
    int growth = 0;  // with which the promised blocks were counted
  };
  // A running sequence, and how many older choices of its call run.
  struct Victim {
    Entry* entry = nullptr;
    int elders = 0;
  };

  Batch(CacheManager cache, Policy policy) : cache_(std::move(cache)), policy_(policy) {}

  void Add(std::unique_ptr<Entry> entry);
  // Returns whether it was there.
  bool Remove(const control::AttemptId& id);
  void RemoveIf(absl::FunctionRef<bool(const Entry&)> condition);
  // The same, for running sequences alone, in their order.
  void RemoveRunningIf(absl::FunctionRef<bool(Entry&)> condition);
  // `entry` must wait, and have claimed its prefix.
  void Admit(Entry& entry);
  // Takes a running sequence's slot and pages, and lets it wait.
  void Preempt(Entry& entry);
  // Readies the sequences whose pages have all arrived. One that lacks some waits again.
  void EndFetches();

  // The running sequences, in the order in which they give way. The oldest is last.
  std::vector<Victim> RankVictims() const;
  // Whom to preempt so that `entry` finds what it lacks, if its claim is enough.
  std::optional<std::vector<Entry*>> FindVictims(const Entry& entry, Lack lack, Claim claim) const;
  // Quicker than FindVictims, and false only if that finds nobody under kOnLargerCalls.
  bool MayDisplace(const Entry& entry) const;
  // Whether `left` has waited longer, or has a better priority under that policy.
  bool IsSenior(const Entry& left, const Entry& right) const;
  bool Outranks(const Entry& left, const Entry& right) const {
    return ClassOf(left) < ClassOf(right);
  }
  // The blocks that running sequences still need for their tokens, and for up to `growth` more
  // each.
  int PromisedBlocks(int growth) const;

  // Both by seniority.
  const std::vector<std::unique_ptr<Entry>>& running() const { return running_; }
  const std::deque<std::unique_ptr<Entry>>& waiting() const { return waiting_; }
  // Null if the sequence no longer runs.
  Entry* FindAdmitted(int slot, uint64_t admission) const;
  const Call& CallOf(const Entry& entry) const { return calls_.at(entry.call); }
  // Grows whenever a sequence comes, goes, is admitted or is preempted.
  uint64_t changes() const { return changes_; }
  CacheManager& cache() { return cache_; }
  // The attempts that were preempted after a report had named them. The caller empties it.
  std::vector<control::AttemptId>& preempted() { return preempted_; }

 private:
  // Of the running sequences, as of so many changes.
  struct Extremes {
    uint64_t changes = 0;
    int largest_call = 0;
    int64_t worst_class = 0;
  };

  // Priority, where it is strict.
  int64_t ClassOf(const Entry& entry) const;
  template <typename Entries>
  void Insert(std::unique_ptr<Entry> entry, Entries& entries);
  template <typename Entries>
  std::unique_ptr<Entry> Extract(const Entry& entry, Entries& entries);
  int PromisedTo(const Entry& entry, int growth) const;
  void Vacate(Entry& entry);
  void Forget(Entry& entry);

  CacheManager cache_;
  Policy policy_;
  std::vector<std::unique_ptr<Entry>> running_;
  std::deque<std::unique_ptr<Entry>> waiting_;
  std::vector<Entry*> by_slot_;  // null where a slot is free
  uint64_t admissions_ = 0;
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, Entry*> by_attempt_;
  absl::flat_hash_map<uint64_t, Call> calls_;
  std::vector<control::AttemptId> preempted_;
  uint64_t changes_ = 0;
  mutable Extremes extremes_;
};

}  // namespace conclave::worker
