#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace conclave::text::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kSymbol,  // an operator, a bracket, or one of {{ }} {% %}
    kName,
    kString,  // with its escapes resolved
    kNumber,  // without its underscores
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// Applies white space control, with trim_blocks and lstrip_blocks on, and drops comments. `source`
// is UTF-8. The last token is kEnd.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace conclave::text::jinja
