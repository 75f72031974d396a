// What a step gives a sequence.
#pragma once

#include <cstdint>
#include <span>

#include "worker/plan/step_plan.h"

namespace conclave::worker {

// The draws that stand by kernels::CountVerified, of which all but the last are accepted drafts.
// `drafts` begin with those that the step had.
std::span<const int32_t> VerifiedTokens(const kernels::PlannedSequence& sequence,
                                        std::span<const int32_t> drafts, const PassResult& result);

}  // namespace conclave::worker
