// Decides how many tokens to draft after a step, and finds them by the chosen method.
#pragma once

#include <span>
#include <vector>

#include "conclave/control/control.pb.h"
#include "model/common/model_basics.h"
#include "worker/exchange/communicator.h"
#include "worker/plan/step_plan.h"
#include "worker/scheduler/sequence.h"

namespace conclave::worker {

struct DraftBudget {
  int spare_rows = 0;  // how many rows of drafts cost a rank's step little
  int max_step_tokens = 0;
};

// See SchedulerLimits::draft_room.
int DraftRoom(const control::Speculation& settings, const model::ModelBasics& model);

// How many tokens each sequence drafts. It falls as the busiest rank fills, and is the same on
// every rank of the group.
int DraftDepth(const control::Speculation& settings, const model::ModelBasics& model,
               DraftBudget budget, std::span<const StepHeader> headers);

// A step that has run and is not yet committed.
struct FinishedStep {
  const StepPlan& plan;
  std::span<const PassResult> passes;
  std::vector<const Sequence*> sequences;  // as Scheduler::planned gives them
};

// Collects what the MTP block's passes drew, or looks up n-grams.
Drafts MakeDrafts(const control::Speculation& settings, int depth, const FinishedStep& step);

}  // namespace conclave::worker
