#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace conclave::text::jinja {

// Runs a template under the thread's Budget. `variables` is a dict with string keys. Throws an
// Error that has its line.
std::string Render(const Block& program, const Value& variables);

}  // namespace conclave::text::jinja
