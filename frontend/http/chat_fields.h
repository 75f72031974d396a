#pragma once

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Reads a body's messages, its tools, and what else goes to the chat template.
void ReadChat(const JsonField& body, v1::Chat& chat);

}  // namespace conclave::frontend
