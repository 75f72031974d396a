#include "grammar/schema/late_checks.h"

#include <charconv>
#include <set>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "base/unicode.h"
#include "text/parsers/gemma_values.h"

namespace conclave::grammar {
namespace {

// The fewest and the most that are allowed follow these, as in "jsonLength_1_80".
constexpr std::string_view kJsonLength = "jsonLength_";
constexpr std::string_view kBareLength = "bareLength_";
constexpr std::string_view kMembers = "minProperties_";
constexpr size_t kMaxNumeralBytes = 64;

// The count after the last underscore, which is then taken off with it.
size_t TakeCount(std::string_view& check) {
  const size_t underscore = check.rfind('_');
  if (underscore == std::string_view::npos) return 0;
  size_t count = 0;
  std::from_chars(check.begin() + underscore + 1, check.end(), count);
  check = check.substr(0, underscore);
  return count;
}

absl::Status Require(bool holds, std::string_view deed) {
  return holds ? absl::OkStatus() : InvalidArgument("the model {}", deed);
}

absl::Status CheckLength(std::string_view check, std::string_view text) {
  const size_t length = CountCharacters(text);
  RETURN_IF_ERROR(
      Require(length <= TakeCount(check),
              "wrote a string that is longer than its `maxLength` or `pattern` allows"));
  return Require(length >= TakeCount(check),
                 "wrote a string that is shorter than its `minLength` or `pattern` allows");
}

// No text is one value in JSON and another in Gemma's notation.
absl::StatusOr<Json> ParseCheckedValue(std::string_view text) {
  if (absl::StatusOr<Json> value = ParseJson(text); value.ok()) return value;
  text::JsonStream stream;
  std::string json;
  text::GemmaTranslator().Read(text, /*ended=*/true, stream, json);
  return ParseJson(json);
}

}  // namespace

std::string MembersCheck(int64_t min_members) { return fmt::format("{}{}", kMembers, min_members); }

std::string JsonLengthCheck(int64_t min_length, int64_t max_length) {
  return fmt::format("{}{}_{}", kJsonLength, min_length, max_length);
}

std::string BareLengthCheck(int64_t min_length, int64_t max_length, std::string_view end) {
  const size_t extra = CountCharacters(end);
  return fmt::format("{}{}_{}", kBareLength, min_length + extra, max_length + extra);
}

absl::Status RunLateCheck(std::string_view check, std::string_view text) {
  if (check.starts_with(kBareLength)) return CheckLength(check, text);
  if (check == kDigitsCheck) {
    return Require(text.size() <= kMaxNumeralBytes, "wrote too many digits for a `multipleOf`");
  }
  const bool is_string = check.starts_with(kJsonLength);
  if (!is_string && check != kUniqueItemsCheck && !check.starts_with(kMembers)) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Json value, ParseCheckedValue(text));
  if (is_string) return CheckLength(check, value.is_string() ? value.get<std::string>() : "");
  if (check == kUniqueItemsCheck) {
    return Require(std::set<Json>(value.begin(), value.end()).size() == value.size(),
                   "repeated an item of an array that has `uniqueItems`");
  }
  return Require(value.size() >= TakeCount(check),
                 "repeated a name, and so fell short of `minProperties`");
}

}  // namespace conclave::grammar
