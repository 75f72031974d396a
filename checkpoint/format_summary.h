#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest/ledger.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {

// Counts a manifest's matrices by kind and format, in the order that a token meets them.
std::vector<FormatUse> SummarizeFormats(const Manifest& manifest,
                                        const model::ModelTensors& tensors);

}  // namespace conclave::checkpoint
