// The one rule by which drafts of any origin are accepted.
#pragma once

#include <cstdint>
#include <span>

#include "worker/plan/step_plan.h"

namespace conclave::worker {

// The tokens that a step gives a sequence: what the model drew after the last known token, and then
// after each draft for as long as the drafts equal those draws. All but the last are thus accepted
// drafts. A draw depends only on the tokens before it and on the seed, so these are the very tokens
// that would have come one step at a time. kNoToken can only come first, and alone.
std::span<const int32_t> VerifiedTokens(const SequenceDraws& draws, const StepPlan& plan,
                                        const StepResult& result);

}  // namespace conclave::worker
