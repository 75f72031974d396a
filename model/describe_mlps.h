// Reads which layers have experts, how wide each MLP is, and how tokens are routed.
#pragma once

#include "model/config.h"
#include "model/families.h"
#include "model/model_description.h"

namespace conclave::model {

// Sets each layer's `mlp`, from the text model's settings.
void DescribeMlps(const Family& family, const Config& config, ModelDescription& model);

}  // namespace conclave::model
