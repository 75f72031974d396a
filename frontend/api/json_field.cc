#include "frontend/api/json_field.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <type_traits>

#include <nlohmann/json.hpp>

#include "base/memory_budget.h"
#include "base/printable.h"
#include "frontend/api/field_error.h"
#include "net/client_limits.h"

namespace conclave::frontend {
namespace {

constexpr size_t kMaxQuotedBytes = 40;
// Nothing that a value is compared with is larger.
constexpr size_t kMaxComparedValues = 16;
constexpr size_t kMaxComparedBytes = 1024;

template <typename Integer>
std::optional<Integer> ToInteger(const JsonText& value) {
  if (!value.is_number()) return std::nullopt;
  Integer integer = 0;
  const auto [end, error] = std::from_chars(value.text().begin(), value.text().end(), integer);
  if (end == value.text().end())
    return error == std::errc() ? std::optional(integer) : std::nullopt;
  const double number = value.Number();
  if (std::fabs(number) >= 0x1p53 || std::trunc(number) != number) return std::nullopt;
  if (!std::in_range<Integer>(static_cast<int64_t>(number))) return std::nullopt;
  return static_cast<Integer>(number);
}

// Empty if `value` has another type, or does not fit.
template <typename Value>
std::optional<Value> Convert(const JsonText& value) {
  if constexpr (std::is_same_v<Value, bool>) {
    if (value.is_boolean()) return value.text() == "true";
  } else if constexpr (std::is_same_v<Value, std::string>) {
    if (value.is_string()) return value.String();
  } else if constexpr (std::is_same_v<Value, float>) {
    if (value.is_number() && std::fabs(value.Number()) < 1e38) {
      return static_cast<float>(value.Number());
    }
  } else {
    return ToInteger<Value>(value);
  }
  return std::nullopt;
}

template <typename Value>
constexpr std::string_view TypeName() {
  if (std::is_same_v<Value, bool>) return "true or false";
  if (std::is_same_v<Value, std::string>) return "a string";
  if (std::is_same_v<Value, float>) return "a number";
  return sizeof(Value) == 4 ? "a 32-bit integer" : "a signed 64-bit integer";
}

}  // namespace

struct JsonField::Reading {
  absl::Status fault;
  size_t items = 0;
  MemoryCharge memory = MemoryCharge::ForThisThread();
};

absl::Status JsonField::Read(std::string_view text,
                             const std::function<void(const JsonField& object)>& read) {
  ASSIGN_OR_RETURN(const JsonText json, JsonText::Check(text));
  if (!json.is_object())
    return InvalidArgument("expected a JSON object, found {}", json.type_name());
  Reading reading;
  read(JsonField(json, "", reading));
  return reading.fault;
}

bool JsonField::IsAbsentOrAmong(std::string_view list) const {
  if (!given()) return true;
  if (CountJsonValues(value_.text()) > kMaxComparedValues) return false;
  const std::string compact = Dump();
  if (compact.size() > kMaxComparedBytes) return false;
  const OrderedJson values = ParseOrderedJson(list).value();
  return std::find(values.begin(), values.end(), ParseOrderedJson(compact).value()) != values.end();
}

JsonField JsonField::operator[](std::string_view name) const {
  if (!ExpectObject()) return Member(name, {});
  const auto found = std::ranges::find(members(), name, &Members::value_type::first);
  return Member(name, found == members().end() ? JsonText() : found->second);
}

JsonField JsonField::FirstGiven(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if ((*this)[name].given()) return (*this)[name];
  }
  return (*this)[*names.begin()];
}

JsonField JsonField::front() const {
  const std::optional<JsonText> first = is_list() ? value_.children().Next() : std::nullopt;
  return first ? Item(0, *first) : JsonField({}, path_, reading_);
}

void JsonField::ForEachItem(const std::function<void(const JsonField& item)>& visit) const {
  if (!ExpectList() || !AffordItems(value_.CountChildren())) return;
  JsonText::Children items = value_.children();
  for (size_t index = 0; reading_.fault.ok(); ++index) {
    const std::optional<JsonText> item = items.Next();
    if (!item) return;
    visit(Item(index, *item).Required());
  }
}

void JsonField::ForEachMember(
    const std::function<void(std::string_view name, const JsonField& member)>& visit) const {
  if (!ExpectObject() || !Afford(members().size() * net::kBytesOfAnItem)) return;
  for (const auto& [name, value] : members()) {
    if (reading_.fault.ok()) visit(name, Member(Printable(name, kMaxQuotedBytes), value));
  }
}

template <typename Value>
std::optional<Value> JsonField::As() const {
  // Once for the result, and once for the reader's copy.
  if (is_string() && !Afford(2 * value_.text().size())) return std::nullopt;
  std::optional<Value> converted = Convert<Value>(value_);
  if (!converted && given()) Mistyped(TypeName<Value>());
  return converted;
}

template <typename Value>
std::vector<Value> JsonField::AsList() const {
  std::vector<Value> elements;
  if (!ExpectList()) return elements;
  const size_t count = value_.CountChildren();
  const bool fits = std::is_same_v<Value, std::string>
                        ? AffordItems(count) && Afford(value_.text().size())
                        : Afford(2 * count * sizeof(Value));
  if (!fits) return elements;
  elements.reserve(count);
  JsonText::Children items = value_.children();
  while (const std::optional<JsonText> item = items.Next()) {
    std::optional<Value> element = Convert<Value>(*item);
    if (!element) {
      Item(elements.size(), *item).Mistyped(TypeName<Value>());
      break;
    }
    elements.push_back(*std::move(element));
  }
  return elements;
}

template std::optional<bool> JsonField::As() const;
template std::optional<float> JsonField::As() const;
template std::optional<int32_t> JsonField::As() const;
template std::optional<int64_t> JsonField::As() const;
template std::optional<std::string> JsonField::As() const;
template std::vector<int32_t> JsonField::AsList() const;
template std::vector<std::string> JsonField::AsList() const;

std::optional<std::string> JsonField::AsObjectText() const {
  return ExpectObject() ? std::optional(Dump()) : std::nullopt;
}

std::optional<std::string> JsonField::AsJsonText() const {
  return is_string() ? As<std::string>() : AsObjectText();
}

// The text doubles as it grows, and is copied.
std::string JsonField::Dump() const {
  return Afford(4 * value_.text().size()) ? value_.Compact() : "null";
}

const JsonField& JsonField::Required() const {
  if (!given()) Refuse("is required");
  return *this;
}

void JsonField::Refuse(std::string_view complaint) const {
  if (reading_.fault.ok()) reading_.fault = BadField(path_, "{}", complaint);
}

void JsonField::Mistyped(std::string_view expected) const {
  if (!reading_.fault.ok()) return;
  Refuse(fmt::format("must be {}, not {}", expected,
                     is_list() || value_.is_object() ? fmt::format("an {}", value_.type_name())
                                                     : Printable(Dump(), kMaxQuotedBytes)));
}

JsonField JsonField::Item(size_t index, JsonText value) const {
  return {value, fmt::format("{}[{}]", path_, index), reading_};
}

JsonField JsonField::Member(std::string_view name, JsonText value) const {
  return {value, (path_.empty() ? "" : path_ + ".").append(name), reading_};
}

const JsonField::Members& JsonField::members() const {
  if (members_) return *members_;
  Members& all = members_.emplace();
  JsonText::Children children = value_.children();
  while (const std::optional<JsonText> key = children.Next()) {
    if (!Afford(key->text().size())) break;
    std::string name = key->String();
    // As in Python, a repeated key keeps its first place and its last value.
    auto place = std::ranges::find(all, name, &Members::value_type::first);
    if (place == all.end()) place = all.emplace(place, std::move(name), JsonText());
    place->second = children.Next().value();
  }
  return all;
}

bool JsonField::Afford(size_t bytes) const {
  const absl::Status refusal = reading_.memory.Take(bytes);
  reading_.fault.Update(refusal);
  return refusal.ok();
}

bool JsonField::AffordItems(size_t count) const {
  reading_.items += count;
  if (reading_.items <= net::kMaxRequestItems) return Afford(count * net::kBytesOfAnItem);
  Refuse(
      fmt::format("is too long: the lists of a request may have {} items in all, besides token ids",
                  net::kMaxRequestItems));
  return false;
}

bool JsonField::ExpectList() const {
  if (given() && !is_list()) Mistyped("a list");
  return is_list();
}

bool JsonField::ExpectObject() const {
  if (given() && !value_.is_object()) Mistyped("an object");
  return value_.is_object();
}

absl::StatusOr<OrderedJson> ParseObjectField(std::string_view field, std::string_view text) {
  absl::StatusOr<OrderedJson> object = ParseOrderedJson(text);
  RETURN_IF_ERROR(Blaming(field, WithContext(object.status(), field)));
  if (!object->is_object()) return BadField(field, "must be an object");
  return object;
}

}  // namespace conclave::frontend
