// Python's two format languages, as far as templates use them.
#pragma once

#include <string>
#include <string_view>

#include "text/jinja/arguments.h"

namespace conclave::text::jinja {

// format % values, with the conversions s, r, d, i, x, e, f and g, the flags - and 0, a width and a
// precision. `values` is a tuple, a dict for %(name)s, or the only value.
std::string FormatWithPercent(std::string_view format, const Value& values);

// format.format(arguments), with the fields {}, {0} and {name}.
std::string FormatWithBraces(std::string_view format, const Arguments& arguments);

}  // namespace conclave::text::jinja
