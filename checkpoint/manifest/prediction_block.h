// Finds out from a checkpoint's tensors whether it can draft tokens. Its config cannot say:
// conversions drop the block and keep num_nextn_predict_layers, and so do releases with DSpark.
#pragma once

#include "base/findings.h"
#include "checkpoint/files/safetensors.h"
#include "model/families.h"

namespace conclave::checkpoint {

// Whether any part of the family's block is there, so that the manifest can name what is missing.
// If not, a notice says why the model is served without speculation. Null `tensors` are made-up
// ones.
bool FindPredictionBlock(const model::Family& family, const TensorsByName* tensors,
                         Findings& findings);

}  // namespace conclave::checkpoint
