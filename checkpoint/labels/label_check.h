// Turns quantization labels into hints for the formats, and afterwards reports where they were
// wrong.
#pragma once

#include <string_view>

#include "base/findings.h"
#include "checkpoint/files/tensor_store.h"
#include "checkpoint/formats/format.h"
#include "checkpoint/labels/quantization_labels.h"
#include "checkpoint/manifest/ledger.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {

// `values` is null when only the headers are at hand. Otherwise it must outlive the hints.
FormatHints MakeHints(const QuantizationLabels& labels, const TensorStore* values,
                      Findings& findings);

// `flag` is what --quantization says, or empty.
void CheckLabels(const QuantizationLabels& labels, std::string_view flag, const Manifest& manifest,
                 const model::ModelTensors& tensors, Findings& findings);

}  // namespace conclave::checkpoint
