#include "base/json_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"

namespace conclave {
namespace {

// Building an ordered object compares each key with those before it. This is six of the largest.
constexpr size_t kMaxOrderedKeyPairs = 50'400'000;
// No integer with this many digits is out of any range.
constexpr size_t kSafeDigits = 18;

bool IsSpace(char symbol) {
  return symbol == ' ' || symbol == '\n' || symbol == '\r' || symbol == '\t';
}
bool IsDigit(char symbol) { return symbol >= '0' && symbol <= '9'; }
bool Opens(char symbol) { return symbol == '[' || symbol == '{'; }
bool Closes(char symbol) { return symbol == ']' || symbol == '}'; }
bool Separates(char symbol) { return symbol == ',' || symbol == ':' || IsSpace(symbol); }

bool IsShortInteger(std::string_view number) {
  return number.size() <= kSafeDigits && std::ranges::all_of(number, IsDigit);
}

// Infinite if it is too large.
double ToDouble(std::string_view number) {
  double value = 0;
  if (std::from_chars(number.begin(), number.end(), value).ec == std::errc()) return value;
  return std::strtod(std::string(number).c_str(), nullptr);  // which tells too small from too large
}

bool Consume(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

std::optional<char32_t> ConsumeCodeUnit(std::string_view& text) {
  uint16_t unit = 0;
  if (!Consume(text, "\\u") || text.size() < 4) return std::nullopt;
  if (std::from_chars(text.data(), text.data() + 4, unit, 16).ptr != text.data() + 4) {
    return std::nullopt;
  }
  text.remove_prefix(4);
  return unit;
}

// `text` starts with a backslash. Empty if that starts no character.
std::optional<char32_t> ConsumeEscape(std::string_view& text) {
  constexpr std::string_view kNames = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  if (text.size() < 2) return std::nullopt;
  if (const size_t named = kNames.find(text[1]); named != std::string_view::npos) {
    text.remove_prefix(2);
    return static_cast<uint8_t>(kMeanings[named]);
  }
  const std::optional<char32_t> first = ConsumeCodeUnit(text);
  if (!first || *first < 0xD800 || *first > 0xDFFF) return first;
  const std::optional<char32_t> second = ConsumeCodeUnit(text);
  if (*first > 0xDBFF || !second || *second < 0xDC00 || *second > 0xDFFF) return std::nullopt;
  return 0x10000 + ((*first - 0xD800) << 10) + (*second - 0xDC00);
}

// Of the well-formed value that `text` starts with.
size_t LengthOfValue(std::string_view text) {
  if (text.front() == '"') return EndOfJsonString(text, 0) + 1;
  if (!Opens(text.front())) {
    const auto ends = [](char symbol) { return Separates(symbol) || Closes(symbol); };
    return std::ranges::find_if(text, ends) - text.begin();
  }
  size_t at = 0;
  for (int depth = 0; at == 0 || depth > 0; ++at) {
    if (text[at] == '"') at = EndOfJsonString(text, at);
    depth += static_cast<int>(Opens(text[at])) - static_cast<int>(Closes(text[at]));
  }
  return at;
}

// RFC 8259. It recurses, so the depth must have been checked. A method that fails leaves `rest` at
// the fault, and names what was `expected` there.
struct SyntaxCheck {
  std::string_view rest;
  std::string_view expected;

  bool Fail(std::string_view wanted) {
    expected = wanted;
    return false;
  }

  void SkipSpaces() { rest.remove_prefix(std::ranges::find_if_not(rest, IsSpace) - rest.begin()); }

  bool Mark(std::string_view mark) {
    SkipSpaces();
    return Consume(rest, mark);
  }

  bool Value() {
    SkipSpaces();
    if (!rest.empty() && (IsDigit(rest[0]) || rest[0] == '-')) return Number();
    if (Consume(rest, "\"")) return RestOfString();
    if (Consume(rest, "[")) return RestOfArray();
    if (Consume(rest, "{")) return RestOfObject();
    return Consume(rest, "true") || Consume(rest, "false") || Consume(rest, "null") ||
           Fail("a value");
  }

  bool RestOfArray() {
    if (Mark("]")) return true;
    do {
      if (!Value()) return false;
    } while (Mark(","));
    return Mark("]") || Fail("',' or ']'");
  }

  bool RestOfObject() {
    if (Mark("}")) return true;
    do {
      if (!Mark("\"")) return Fail("a key in double quotes");
      if (!RestOfString()) return false;
      if (!Mark(":")) return Fail("':'");
      if (!Value()) return false;
    } while (Mark(","));
    return Mark("}") || Fail("',' or '}'");
  }

  bool RestOfString() {
    const auto is_plain = [](uint8_t byte) {
      return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\';
    };
    while (true) {
      rest.remove_prefix(std::ranges::find_if_not(rest, is_plain) - rest.begin());
      if (rest.empty()) return Fail("the quote that ends a string");
      if (Consume(rest, "\"")) return true;
      if (!UnusualCharacter()) return false;
    }
  }

  bool UnusualCharacter() {
    if (rest[0] == '\\') {
      return ConsumeEscape(rest) ||
             Fail("an escape such as \\n or \\u00e9, with surrogates in pairs");
    }
    if (static_cast<uint8_t>(rest[0]) < 0x20) return Fail("an escape, not a control character");
    int32_t character = 0;
    const ptrdiff_t length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(rest.data()),
                                              std::ssize(rest), &character);
    if (length < 0) return Fail("UTF-8");
    rest.remove_prefix(length);
    return true;
  }

  bool Digits() {
    const size_t count = std::ranges::find_if_not(rest, IsDigit) - rest.begin();
    rest.remove_prefix(count);
    return count > 0 || Fail("a digit");
  }

  bool Number() {
    const char* start = rest.data();
    Consume(rest, "-");
    if (!Consume(rest, "0") && !Digits()) return false;
    if (Consume(rest, ".") && !Digits()) return false;
    if (Consume(rest, "e") || Consume(rest, "E")) {
      if (!Consume(rest, "+")) Consume(rest, "-");
      if (!Digits()) return false;
    }
    const std::string_view number(start, rest.data());
    return IsShortInteger(number) || std::isfinite(ToDouble(number)) || Fail("a smaller number");
  }
};

absl::Status SyntaxError(std::string_view text, const SyntaxCheck& failed) {
  const std::string_view before(text.data(), failed.rest.data());
  return InvalidArgument("invalid JSON at line {}, column {}: expected {}{}",
                         std::ranges::count(before, '\n') + 1,
                         before.size() - (before.rfind('\n') + 1) + 1, failed.expected,
                         failed.rest.empty() ? ", found the end" : "");
}

}  // namespace

absl::StatusOr<JsonText> JsonText::Check(std::string_view text) {
  RETURN_IF_ERROR(CheckJsonLimits(text, /*ordered=*/true));
  Consume(text, "\xEF\xBB\xBF");
  SyntaxCheck check{.rest = text};
  check.SkipSpaces();
  const char* start = check.rest.data();
  if (!check.Value()) return SyntaxError(text, check);
  const JsonText value({start, check.rest.data()});
  check.SkipSpaces();
  // A program in C may send the end of its string too.
  if (check.rest.empty() || check.rest.front() == '\0') return value;
  check.Fail("nothing more");
  return SyntaxError(text, check);
}

std::optional<JsonText> JsonText::Children::Next() {
  rest_.remove_prefix(std::ranges::find_if_not(rest_, Separates) - rest_.begin());
  if (rest_.empty()) return std::nullopt;
  const JsonText child(rest_.substr(0, LengthOfValue(rest_)));
  rest_.remove_prefix(child.text_.size());
  return child;
}

std::string_view JsonText::type_name() const {
  if (is_object()) return "object";
  if (is_array()) return "array";
  if (is_string()) return "string";
  if (is_number()) return "number";
  return is_null() ? "null" : "boolean";
}

std::string JsonText::String() const {
  std::string_view rest = text_.substr(1, text_.size() - 2);
  std::string contents;
  contents.reserve(rest.size());
  while (true) {
    const std::string_view plain = rest.substr(0, rest.find('\\'));
    contents += plain;
    rest.remove_prefix(plain.size());
    if (rest.empty()) return contents;
    std::array<uint8_t, 4> bytes{};
    const auto character = static_cast<int32_t>(ConsumeEscape(rest).value());
    contents.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data()));
  }
}

double JsonText::Number() const { return ToDouble(text_); }

size_t JsonText::CountChildren() const {
  size_t count = 0;
  for (Children all = children(); all.Next();) ++count;
  return count;
}

std::string JsonText::Compact() const {
  std::string compact;
  for (std::string_view rest = text_; !rest.empty();) {
    const bool is_mark = Opens(rest[0]) || Closes(rest[0]) || Separates(rest[0]);
    const JsonText token(rest.substr(0, is_mark ? 1 : LengthOfValue(rest)));
    rest.remove_prefix(token.text_.size());
    if (token.is_string() && token.text_.find('\\') != std::string_view::npos) {
      compact += Json(token.String()).dump();
    } else if (token.is_number() && !IsShortInteger(token.text_)) {
      compact += Json::parse(token.text_).dump();
    } else if (!IsSpace(token.text_[0])) {
      compact += token.text_;
    }
  }
  return compact;
}

// Copying or printing a value recurses, so the limits are enforced before one is built.
absl::Status CheckJsonLimits(std::string_view text, bool ordered) {
  size_t key_pairs = 0;
  std::vector<size_t> keys_by_level;
  for (size_t at = 0; at < text.size(); ++at) {
    const char symbol = text[at];
    if (symbol == '"') {
      at = EndOfJsonString(text, at);
    } else if (Opens(symbol)) {
      if (keys_by_level.size() == kMaxJsonDepth) {
        return InvalidArgument("JSON is nested more than {} levels deep", kMaxJsonDepth);
      }
      keys_by_level.push_back(0);
    } else if (keys_by_level.empty()) {
      continue;
    } else if (Closes(symbol)) {
      keys_by_level.pop_back();
    } else if (symbol == ':' && ordered) {
      key_pairs += keys_by_level.back()++;
      if (keys_by_level.back() > kMaxOrderedJsonKeys || key_pairs > kMaxOrderedKeyPairs) {
        return InvalidArgument(
            "JSON has an object of more than {} keys, or many of nearly that size",
            kMaxOrderedJsonKeys);
      }
    }
  }
  return absl::OkStatus();
}

size_t CountJsonValues(std::string_view text) {
  size_t count = 0;
  char previous = ',';
  for (size_t at = 0; at < text.size(); ++at) {
    const char symbol = text[at];
    if (IsSpace(symbol)) continue;
    // In an object it is the key that is counted.
    if ((previous == ',' || Opens(previous)) && !Closes(symbol)) ++count;
    if (symbol == '"') at = EndOfJsonString(text, at);
    previous = symbol;
  }
  return count;
}

size_t EndOfJsonString(std::string_view text, size_t opening) {
  size_t at = opening + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

}  // namespace conclave
