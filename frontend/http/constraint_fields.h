#pragma once

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Reads response_format, structured_outputs, vLLM's older guided_* fields and SGLang's. At most one
// of them may ask for something.
v1::Constraint ReadConstraint(const JsonField& body);

}  // namespace conclave::frontend
