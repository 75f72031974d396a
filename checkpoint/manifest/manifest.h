// Finds the tensors that a model's sublayers declare among those of a checkpoint.
#pragma once

#include "base/findings.h"
#include "checkpoint/files/safetensors.h"
#include "checkpoint/manifest/ledger.h"
#include "model/families.h"
#include "model/model_description.h"

namespace conclave::checkpoint {

// The result points into `tensors`, and is complete unless a fault was reported. It lacks
// model::kHead only when the config allows that and the checkpoint stores one matrix for both ends.
Manifest BuildManifest(const model::Family& family, const model::Config& config,
                       const model::ModelDescription& model, const TensorsByName& tensors,
                       const FormatHints& hints, Findings& findings);

}  // namespace conclave::checkpoint
