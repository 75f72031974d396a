// What masks cannot enforce at a fair cost is checked as soon as the value has been written. The
// grammar marks such a value with an XGrammar capture, whose name says what to check.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <absl/status/status.h>

namespace conclave::grammar {

// For a JSON array.
inline constexpr std::string_view kUniqueItemsCheck = "uniqueItems";
// For a numeral. One that overflows a double is no number to most readers.
inline constexpr std::string_view kDigitsCheck = "multipleOfDigits";
// For a JSON object.
std::string MembersCheck(int64_t min_members);
// For a JSON string with its quotes, and for bare text followed by `end`.
std::string JsonLengthCheck(int64_t min_length, int64_t max_length);
std::string BareLengthCheck(int64_t min_length, int64_t max_length, std::string_view end);

// kInvalidArgument, naming the keyword, if `text` fails the check. Any other capture passes.
absl::Status RunLateCheck(std::string_view check, std::string_view text);

}  // namespace conclave::grammar
