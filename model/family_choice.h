// Finds a model's family by the labels in its config: `architectures` and `model_type`.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/families.h"

namespace conclave::model {

// The architecture's family, and then the model type's if that is another. Empty, after reporting
// a fault, when neither label names a family that is implemented.
std::vector<const Family*> LabelledFamilies(const Config& config);

// Warns of a label that is not `family`'s. Returns false, after reporting a fault, if the label
// may be true: it is a real model's, or the checkpoint has a class of its own, or settings that
// `family` does not read.
bool AcceptLabels(const Family& family, const Config& config);

// The first of LabelledFamilies, for use without tensors. Null after reporting a fault.
const Family* FindFamily(const Config& config);

// Whether the config calls `family` by its multimodal label.
bool IsLabelledMultimodal(const Family& family, const Config& config);

}  // namespace conclave::model
