// Continuous batching with chunked prefill, for one rank. It touches no device and no socket.
#pragma once

#include <array>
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
// A sequence whose guide is busy, or whose prefix is on its way from a lower tier, is passed over,
// and keeps its place and its pages. A guide moves only at a commit.
//
// A plan is pending until it is committed. While one is, the next may be made, in which a sequence
// takes its tokens from the device, and has pages for whatever the pending step accepts:
//
//   Plan, (PlanAhead, Commit)..., Commit
//
// A sequence that has ended or been aborted keeps its rows in the pending plans. Their results are
// ignored, and they lie beyond all that it has published.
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
  // Plans a step after all that have been committed. Pending ones are abandoned, which loses
  // nothing, whether they have run or not. A plan stays valid while it is pending, which an empty
  // one never is.
  const StepPlan& Plan();
  // Plans the step after the one that is pending, if one is. `depth` is how many tokens its MTP
  // block drafts. Null if its commit must come first, for the sake of a grammar or a preemption.
  // Whatever this returns, that commit must come before the next call.
  const StepPlan* PlanAhead(int depth);
  // Of the oldest pending plan, in its order. Those that have left are null.
  std::vector<const Sequence*> planned() const;
  // Adds an empty Progress to the report for each of the latest plan's sequences that was not in
  // the step before, and returns whether there is one. If the step kills a rank, the coordinator
  // then knows who was in it.
  bool AnnounceNewcomers();
  // Applies the result of the oldest pending plan, and keeps `drafts`, if there are any.
  void Commit(const PassResult& result, Drafts drafts = {});

  // What has happened since the last report, if anything has. It first ends the attempts whose
  // guides have failed, which no plan has.
  std::optional<control::StepReport> TakeReport();

  CacheManager& cache() { return cache_; }

 private:
  struct Step {
    struct Member {
      uint64_t admission = 0;
      size_t first_prompt_row = 0;  // among those that are scored
    };

    StepPlan plan;
    std::vector<Member> members;  // one for each of the plan's sequences
  };

  // Makes a plan of the grants.
  const StepPlan& WritePlan();
  Entry* FindMember(const Step& step, size_t index) const;
  void EndFailedGrammars();

  // Commits the oldest plan's sequence `index`, and returns whether it has ended.
  bool CommitRows(Sequence& sequence, size_t index, const PassResult& result);
  // Appends the verified tokens one by one, until one ends the sequence. Returns false if none
  // could be drawn.
  bool CommitTokens(Sequence& sequence, size_t index, const PassResult& result,
                    control::Progress& progress);
  const Step& oldest() const { return steps_[oldest_]; }
  control::Progress& AddProgress(const Sequence& sequence);
  control::StepReport& report();

  SchedulerLimits limits_;
  Batch batch_;
  CacheManager& cache_ = batch_.cache();
  StepDivider divider_{batch_, limits_};
  std::array<Step, 2> steps_;
  size_t oldest_ = 0;
  size_t latest_ = 0;
  size_t pending_ = 0;
  std::optional<control::StepReport> report_;  // empty until something happens
};

}  // namespace conclave::worker
