#include "grammar/late_checks.h"

#include <charconv>
#include <set>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "text/unicode.h"

namespace conclave {
namespace {

constexpr std::string_view kJsonLength = "maxJsonLength_";
constexpr std::string_view kBareLength = "maxBareLength_";

absl::Status CheckLength(std::string_view limit, std::string_view text) {
  size_t max_length = 0;
  std::from_chars(limit.begin(), limit.end(), max_length);
  if (CountCharacters(text) <= max_length) return absl::OkStatus();
  return InvalidArgument("the model wrote a string that is longer than its `maxLength`");
}

}  // namespace

std::string JsonLengthCheck(int64_t max_length) {
  return fmt::format("{}{}", kJsonLength, max_length);
}

std::string BareLengthCheck(int64_t max_length, std::string_view end) {
  return fmt::format("{}{}", kBareLength, max_length + CountCharacters(end));
}

absl::Status RunLateCheck(std::string_view check, std::string_view text) {
  if (check.starts_with(kBareLength)) return CheckLength(check.substr(kBareLength.size()), text);
  if (check != kUniqueItemsCheck && !check.starts_with(kJsonLength)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Json value, ParseJson(text));
  if (check != kUniqueItemsCheck) {
    return CheckLength(check.substr(kJsonLength.size()),
                       value.is_string() ? value.get<std::string>() : "");
  }
  if (std::set<Json>(value.begin(), value.end()).size() == value.size()) return absl::OkStatus();
  return InvalidArgument("the model repeated an item of an array that has `uniqueItems`");
}

}  // namespace conclave
