// Writes tools and calls as text, for a chat template that cannot show them.
#pragma once

#include <span>
#include <string>

#include "text/parsers/call_object.h"
#include "text/parsers/output_format.h"

namespace conclave::text {

// As a model of that dialect writes them, so OutputParser reads them back. Where the dialect does
// not write JSON, arguments that are no JSON object become one parameter named "arguments".
std::string WriteCalls(CallDialect dialect, std::span<const WholeCall> calls);
// One call's arguments alone.
std::string WriteArguments(CallDialect dialect, const std::string& arguments);

// A paragraph for the system message, with each tool's JSON and the way to call one.
std::string DescribeTools(CallDialect dialect, std::span<const std::string> tools);

}  // namespace conclave::text
