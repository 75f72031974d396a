// What a call would send to the ranks, for gateways that route by its tokens.
#pragma once

#include <absl/status/statusor.h>

#include "base/memory_budget.h"
#include "conclave/v1/inference.pb.h"
#include "frontend/api/inference.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

// As those of tokenizing.h. It refuses what Generate would refuse of the request itself.
absl::StatusOr<RenderedCall> Answer(const v1::GenerateRequest& request, const ServedModel& model,
                                    int max_model_len, MemoryCharge& memory);

}  // namespace conclave::frontend
