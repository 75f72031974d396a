#pragma once

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Reads response_format, structured_outputs, vLLM's older guided_* fields and SGLang's. At most one
// of them may ask for something.
// `format` is the API's own field for it, such as response_format.
v1::Constraint ReadConstraint(const JsonField& body, const JsonField& format);

}  // namespace conclave::frontend
