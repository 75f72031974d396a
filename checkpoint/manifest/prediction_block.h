// Finds out from a checkpoint's tensors whether it can draft tokens. Its config cannot say:
// conversions drop the block and keep num_nextn_predict_layers, and so do releases with DSpark.
#pragma once

#include "base/findings.h"
#include "checkpoint/files/safetensors.h"
#include "model/common/config.h"
#include "model/families.h"

namespace conclave::checkpoint {

// The drafter of which any part is there, so that the manifest can name what is missing. Without
// one, a notice says why the model is served without speculation. Null `tensors` are made-up ones,
// for which the config decides.
model::PredictionBlock FindPredictionBlock(const model::Family& family, const model::Config& config,
                                           const TensorsByName* tensors, Findings& findings);

}  // namespace conclave::checkpoint
