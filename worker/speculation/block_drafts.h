// Plans the passes of a multi-token prediction (MTP) block. It touches no device.
#pragma once

#include <functional>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "worker/plan/step_plan.h"
#include "worker/scheduler/sequence.h"

namespace conclave::worker {

// A step that has run and is not yet committed.
struct FinishedStep {
  const StepPlan& plan;
  const StepResult& result;
  std::vector<const Sequence*> sequences;  // the plan's
};

// Runs a pass with the whole group, and waits for its result.
using PassRunner = std::function<absl::Status(const StepPlan&, StepResult&)>;

// The block's row p takes the model's state at p and token p + 1, and predicts token p + 2. The
// first pass has all of the step's rows, and runs even at depth 0, to keep the block's cache whole.
// Each of the depth - 1 later ones has one row for each sequence that may draft. That holds
// whatever the model drew, so that the step's headers tell every rank what to expect of the others.
absl::StatusOr<Drafts> DraftWithBlock(const FinishedStep& step, int depth, const PassRunner& run);

}  // namespace conclave::worker
