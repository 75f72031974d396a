#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace conclave::text::jinja {

// `source` is UTF-8. Throws an Error that has its line.
Block Parse(std::string_view source);

}  // namespace conclave::text::jinja
