#pragma once

#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Refuses a field that OpenAI or another server would obey, and that would change the result,
// unless its value asks for nothing.
void RefuseUnimplemented(const JsonField& body);
// The same for one message of a chat.
void RefuseUnimplementedInMessage(const JsonField& message);

}  // namespace conclave::frontend
