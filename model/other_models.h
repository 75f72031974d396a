// Knows the labels of real models that are not implemented, so that none is taken for a stray one.
// Many have the tensors of a family here, and differ from it only in their code or its defaults.
#pragma once

#include <string_view>

namespace conclave::model {

// `label` is a model type, such as "smollm3", or an architecture, such as "SmolLM3ForCausalLM".
bool NamesAnotherModel(std::string_view label);

}  // namespace conclave::model
