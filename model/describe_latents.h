// Reads the two forms of latent attention.
#pragma once

#include "model/config.h"
#include "model/families.h"
#include "model/model_description.h"

namespace conclave::model {

// Each sets every layer's `attention`, and the model's ropes and context, from the text model's
// settings.
void DescribeExpandedAttention(const Family& family, const Config& config, ModelDescription& model);
void DescribeCompressedAttention(const Family& family, const Config& config,
                                 ModelDescription& model);

}  // namespace conclave::model
