// Turns a family's config into a model description.
#pragma once

#include "model/common/config.h"
#include "model/family_choice.h"
#include "model/model_description.h"

namespace conclave::model {

// The result means nothing if `config` has reported a fault. Its narrow_type is left for the
// tensors to decide. `block` is a drafter that the family may have.
ModelDescription DescribeModel(const Family& family, const Config& config,
                               PredictionBlock block = PredictionBlock::kNone);

// Whether the config lets the embedding serve as the head.
bool MayTieHead(const Family& family, const Config& config);

}  // namespace conclave::model
