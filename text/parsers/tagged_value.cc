#include "text/parsers/tagged_value.h"

#include <optional>
#include <utility>

#include "text/parsers/json_stream.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

// Where a string is allowed, text this long is not taken for a number or a literal.
constexpr size_t kLongText = 32;

std::optional<std::string> AsJson(std::string_view text) {
  JsonStream stream;
  std::string json;
  stream.Read(text, json);
  stream.End(json);
  if (!stream.complete() || !text.empty()) return std::nullopt;
  return json;
}

// None for a string: where one is allowed, its quotes are part of it.
ValueTypes TypeOf(std::string_view json) {
  if (json.starts_with('"')) return 0;
  if (json.starts_with('{')) return value_type::kObject;
  if (json.starts_with('[')) return value_type::kArray;
  if (json == "null") return value_type::kNull;
  if (json == "true" || json == "false") return value_type::kBoolean;
  return json.find_first_of(".eE") == std::string_view::npos ? value_type::kInteger
                                                             : value_type::kFraction;
}

}  // namespace

bool TaggedValue::MustBeString() const {
  if (types_ == value_type::kString) return true;
  if ((types_ & value_type::kPaddedString) == 0 || held_.size() < kLongText) return false;
  const std::string_view start = TrimSpaces(std::string_view(held_).substr(0, kLongText));
  const bool may_nest = start.starts_with('{') || start.starts_with('[');
  return !may_nest || (types_ & TypeOf(start)) == 0;
}

void TaggedValue::Append(std::string_view text, std::string& json) {
  if (streams_) {
    AppendJsonEscaped(text, json);
    return;
  }
  held_ += text;
  if (!MustBeString()) return;
  streams_ = true;
  AppendJsonEscaped(std::exchange(held_, {}), json += '"');
}

void TaggedValue::Cut(std::string& json) {
  if (!streams_) AppendJsonEscaped(held_, json += '"');
}

void TaggedValue::End(std::string& json) {
  if (!streams_) {
    const std::string_view trimmed = TrimSpaces(held_);
    const std::optional<std::string> value = AsJson(trimmed);
    if (value && ((types_ & value_type::kString) == 0 || (types_ & TypeOf(*value)) != 0)) {
      json += *value;
      return;
    }
    // XGrammar lets white space surround one of a schema's listed strings.
    const bool is_word = (types_ & value_type::kString) == value_type::kWord;
    AppendJsonEscaped(is_word ? trimmed : held_, json += '"');
  }
  json += '"';
}

}  // namespace conclave::text
