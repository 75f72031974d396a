// Turns a sequence's grant into its part of a plan.
#pragma once

#include "worker/plan/step_plan.h"
#include "worker/scheduler/batch.h"

namespace conclave::worker {

// Adds its rows, its draws, and what its slot lacks, which the slot is then taken to have.
void AddToPlan(Entry& entry, StepPlan& plan);

// Where the prompt tokens end that these rows predict.
int EndOfPredictedPrompt(const Sequence& sequence, const kernels::PlannedSequence& rows);

// Whether none of its granted rows can matter to model::LateLayers with this reach: not to its
// logits, and not to the windows that it will publish.
bool IsShallow(const Entry& entry, int reach);

}  // namespace conclave::worker
