// Values as text, the way Python writes them.
#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

// str(value). The undefined is empty.
void Print(const Value& value, StringBuilder& out);
// The same as a string value. One that is a string already is not copied.
Value ToText(const Value& value);
// repr(value).
void PrintRepresentation(const Value& value, StringBuilder& out);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string ToJson(const Value& value, const JsonStyle& style);

}  // namespace conclave::text::jinja
