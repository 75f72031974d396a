// Python's string operations, on UTF-8. Each takes about linear time and charges the budget.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

inline constexpr size_t kAbsent = std::string_view::npos;

// str.isspace, which also counts the ASCII separators.
bool IsSpace(char32_t character);

// Offsets are in bytes, and npos if `part` is absent.
size_t Find(std::string_view text, std::string_view part, size_t from = 0);
size_t FindLast(std::string_view text, std::string_view part);
// The offset of the character `index`, or the text's size.
size_t OffsetOf(std::string_view text, int64_t index);

enum class Sides : uint8_t { kStart, kEnd, kBoth };
// `characters` is a string, or none for white space.
std::string_view Strip(std::string_view text, const Value& characters, Sides sides);

// `separator` is a string, or none for runs of white space. A negative `limit` is no limit.
Items Split(std::string_view text, const Value& separator, int64_t limit);
Items SplitFromEnd(std::string_view text, const Value& separator, int64_t limit);
Items SplitLines(std::string_view text, bool keep_ends);
std::string Replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t limit);
std::string Reverse(std::string_view text);

bool IsCased(char32_t character);
std::string Lower(std::string_view text);
std::string Upper(std::string_view text);
// Lower case, but for the first character and those after one for which `ends_word` holds.
std::string Capitalize(std::string_view text, bool (*ends_word)(char32_t));

// Gives markup. What is markup already is unchanged.
Value EscapeHtml(const Value& value);

}  // namespace conclave::text::jinja
