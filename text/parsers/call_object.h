// Reads a call that is one JSON object, in the forms that cannot be streamed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/parsers/tool_set.h"

namespace conclave::text {

struct WholeCall {
  std::string name;
  std::string arguments;  // a JSON object
};

// The arguments may come before the name, be called "parameters", be wrapped in a string, or be
// absent. Returns nothing if `json` is no such call.
std::optional<WholeCall> ReadCallObject(std::string_view json);

// Whether a call's object has one of the tool's parameters beside its arguments.
bool HasStrayArgument(std::string_view json, const ToolSet& tools, std::string_view tool);

}  // namespace conclave::text
