// Continuous batching with chunked prefill, for one rank. It touches no device and no socket.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "conclave/control/control.pb.h"
#include "worker/cache/cache_manager.h"
#include "worker/plan/step_plan.h"
#include "worker/scheduler/batch.h"
#include "worker/scheduler/step_divider.h"

namespace conclave::worker {

// A sequence is owed the gap between its known and its computed tokens. StepDivider says how much
// of that each gets in a step, and the scheduler turns those grants into a plan, and applies its
// result.
//
// A sequence's drafts follow its known tokens as more rows. Rejecting one only leaves the computed
// length short of it, and no block is published beyond that length.
//
// A sequence whose guide is busy is passed over, and keeps its place and its pages. A guide moves
// only at a commit.
//
// In steady decoding the next step's rows and pages do not depend on the tokens that this one
// draws. A caller that drafts nothing may then start the next step's layers before it commits:
//
//   Plan, (PlanAhead, ResolveAhead, Commit)..., Commit
class Scheduler {
 public:
  Scheduler(CacheManager cache, SchedulerLimits limits);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  void Add(const control::Submit& submit, std::shared_ptr<Guide> guide = nullptr);
  // Does nothing if the attempt has already ended.
  void Abort(const control::AttemptId& id);
  void AbortAll();
  // These two are for the plans that follow.
  void LimitSteps(int tokens);
  void LimitPrefill(int64_t work) { limits_.prefill_work = work; }

  // Gives the running sequences' guides a few milliseconds to get ready.
  void AwaitGuides();
  // Plans the next step. The object is always the same, and holds the latest plan. Add and Abort
  // discard the plan, which loses nothing.
  const StepPlan& Plan();
  // Those of the latest plan, in its order.
  std::vector<const Sequence*> planned() const { return {planned_.begin(), planned_.end()}; }
  // Adds an empty Progress to the report for each of the latest plan's sequences that was not in
  // the step before, and returns whether there is one. If the step kills a rank, the coordinator
  // then knows who was in it.
  bool AnnounceNewcomers();
  // While the latest plan runs: the rows and page tables of the step after it, with placeholders
  // for its tokens and with no draws. Null unless that step would be the same sequences, each with
  // one token more, no grammar and no need to preempt. Ignoring it loses nothing.
  const StepPlan* PlanAhead();
  // Gives what PlanAhead has just returned its tokens, unless one of them ends a sequence. If this
  // succeeds, Commit must follow, and makes it the latest plan, with its draws.
  bool ResolveAhead(const StepResult& result);
  // Applies the result of the latest plan, and keeps `drafts`, if there are any, for the next.
  void Commit(const StepResult& result, Drafts drafts = {});

  // What has happened since the last report, if anything has. It first ends the attempts whose
  // guides have failed, which no plan has.
  std::optional<control::StepReport> TakeReport();

 private:
  // Adds the rows that the sequence was granted to the plan.
  void Schedule(Entry& entry);
  bool IsSteady() const;
  void AdoptAhead();
  void PlanOutputs(const Sequence& sequence, const kernels::SequenceRows& rows, bool may_draft);
  void EndFailedGrammars();

  // Commits the plan's sequence `index`, and returns whether it has ended. `prompt_row` is its
  // first among the scored rows of prompts, and is advanced past its last.
  bool CommitRows(size_t index, const StepResult& result, size_t& prompt_row);
  // Appends the verified tokens one by one, until one ends the sequence. Returns false if none
  // could be drawn.
  bool CommitTokens(size_t index, const StepResult& result, control::Progress& progress);
  control::Progress& AddProgress(const Sequence& sequence);
  control::StepReport& report();

  SchedulerLimits limits_;
  Batch batch_;
  CacheManager& cache_ = batch_.cache();
  StepDivider divider_{batch_, limits_};
  StepPlan plan_;
  std::vector<Entry*> planned_;  // the plan's sequences
  StepPlan ahead_;
  bool ahead_is_resolved_ = false;
  std::optional<control::StepReport> report_;  // empty until something happens
};

}  // namespace conclave::worker
