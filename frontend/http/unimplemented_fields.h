#pragma once

#include <string_view>

#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Refuses a field that OpenAI or another server would obey, and that would change the result,
// unless its value asks for nothing.
// `except` names a field that has a meaning of its own in the body's API.
void RefuseUnimplemented(const JsonField& body, std::string_view except = {});
// The same for one message of a chat.
void RefuseUnimplementedInMessage(const JsonField& message);

}  // namespace conclave::frontend
