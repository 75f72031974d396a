#include "frontend/http/json_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <fmt/core.h>

#include "base/unicode.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

bool NeedsEscape(char byte) {
  return byte == '"' || byte == '\\' || static_cast<uint8_t>(byte) < 0x20;
}

std::string Escape(char byte) {
  if (byte == '"' || byte == '\\') return {'\\', byte};
  if (byte == '\n') return "\\n";
  return fmt::format("\\u{:04x}", static_cast<int>(byte));
}

}  // namespace

JsonWriter& JsonWriter::Value(std::string_view text) {
  const bool ascii = std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; });
  if (!ascii && !IsUtf8(text)) return Value(text::ToValidUtf8(text));
  Literal("\"");
  while (true) {
    const size_t plain = std::ranges::find_if(text, NeedsEscape) - text.begin();
    text_ += text.substr(0, plain);
    if (plain == text.size()) return Close('"');
    text_ += Escape(text[plain]);
    text.remove_prefix(plain + 1);
  }
}

JsonWriter& JsonWriter::Value(double number) {
  if (!std::isfinite(number)) return Value(nullptr);
  const std::string digits = fmt::format("{}", number);
  Literal(digits);
  // Clients with types must read a float.
  if (digits.find_first_of(".e") == std::string::npos) text_ += ".0";
  return *this;
}

JsonWriter& JsonWriter::Integer(int64_t number) {
  std::array<char, 20> digits{};
  return Literal({digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr});
}

JsonWriter& JsonWriter::Literal(std::string_view text) {
  const char last = text_.empty() ? '[' : text_.back();
  if (last != '[' && last != '{' && last != ':') text_ += ',';
  text_ += text;
  return *this;
}

}  // namespace conclave::frontend
