// What checkpoints call the weights of model/weight_shapes.h.
#pragma once

#include <string_view>
#include <vector>

#include "model/families.h"
#include "model/model_description.h"

namespace conclave::model {

// A weight's spellings within its layer, or else within the text model, with the original first.
// They name a matrix's or a norm's module, and any other weight's tensor.
std::vector<std::string_view> SpellingsOf(const Family& family, Role role);

}  // namespace conclave::model
