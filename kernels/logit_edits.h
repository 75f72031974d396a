// The arithmetic of LogitEdits, which the CPU's kernels and CUDA's share.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/host_device.h"
#include "kernels/sampling_operands.h"

namespace conclave::kernels {

// For a row that has tallies.
CONCLAVE_HOST_DEVICE inline float EditLogit(float logit, int32_t token, const SamplingRow& row,
                                            const int32_t* assumed) {
  const LogitEdits& edits = row.edits;
  uint32_t tally = edits.tallies[token];
  for (int index = 0; index < row.assumed_count; ++index) {
    if (assumed[row.first_assumed + index] == token) tally += kTallyGenerated;
  }
  if (edits.biases != nullptr) logit += edits.biases[token];
  if ((tally & ~kTallyStops) != 0) {
    logit = logit > 0 ? logit / edits.repetition : logit * edits.repetition;
  }
  const bool may_stop = row.allowed != nullptr || row.position >= edits.first_stop_position;
  // Subtracting leaves a NaN where the model failed.
  if ((tally & kTallyStops) != 0 && !may_stop) {
    return logit - std::numeric_limits<float>::infinity();
  }
  const uint32_t generated = tally / kTallyGenerated;
  if (generated == 0) return logit;
  return logit - (edits.presence + edits.frequency * static_cast<float>(generated));
}

}  // namespace conclave::kernels
