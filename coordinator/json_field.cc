#include "coordinator/json_field.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "coordinator/field_error.h"

namespace conclave {
namespace {

constexpr size_t kMaxQuotedBytes = 40;

const OrderedJson& Absent() {
  static const OrderedJson absent;
  return absent;
}

template <typename Integer>
std::optional<Integer> ToInteger(const OrderedJson& value) {
  const auto fitted = [](auto number) {
    return std::in_range<Integer>(number) ? std::optional(static_cast<Integer>(number))
                                          : std::nullopt;
  };
  if (value.is_number_unsigned()) return fitted(value.get<uint64_t>());
  if (value.is_number_integer()) return fitted(value.get<int64_t>());
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (std::fabs(number) >= 0x1p53 || std::trunc(number) != number) return std::nullopt;
  return fitted(static_cast<int64_t>(number));
}

// Empty if `value` has another type, or does not fit.
template <typename Value>
std::optional<Value> Convert(const OrderedJson& value) {
  if constexpr (std::is_same_v<Value, bool>) {
    if (value.is_boolean()) return value.get<bool>();
  } else if constexpr (std::is_same_v<Value, std::string>) {
    if (value.is_string()) return value.get<std::string>();
  } else if constexpr (std::is_same_v<Value, float>) {
    if (value.is_number() && std::fabs(value.get<double>()) < 1e38) return value.get<float>();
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

absl::Status JsonField::Read(std::string_view text,
                             const std::function<void(const JsonField& object)>& read) {
  ASSIGN_OR_RETURN(const OrderedJson json, ParseOrderedJson(text));
  if (!json.is_object())
    return InvalidArgument("expected a JSON object, found {}", json.type_name());
  absl::Status fault;
  read(JsonField(json, "", fault));
  return fault;
}

bool JsonField::given() const { return !value_.is_null(); }
bool JsonField::is_string() const { return value_.is_string(); }
bool JsonField::is_list() const { return value_.is_array(); }

bool JsonField::IsAbsentOrAmong(std::string_view list) const {
  if (!given()) return true;
  const OrderedJson values = ParseOrderedJson(list).value();
  return std::find(values.begin(), values.end(), value_) != values.end();
}

JsonField JsonField::operator[](std::string_view name) const {
  if (!ExpectObject()) return Member(name, Absent());
  const auto found = value_.find(std::string(name));
  return Member(name, found == value_.end() ? Absent() : *found);
}

JsonField JsonField::FirstGiven(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if ((*this)[name].given()) return (*this)[name];
  }
  return (*this)[*names.begin()];
}

JsonField JsonField::front() const {
  return is_list() && !value_.empty() ? Item(0) : JsonField(Absent(), path_, fault_);
}

void JsonField::ForEachItem(const std::function<void(const JsonField& item)>& visit) const {
  if (!ExpectList()) return;
  for (size_t index = 0; fault_.ok() && index < value_.size(); ++index) {
    visit(Item(index).Required());
  }
}

void JsonField::ForEachMember(
    const std::function<void(std::string_view name, const JsonField& member)>& visit) const {
  if (!ExpectObject()) return;
  for (const auto& [name, value] : value_.get_ref<const OrderedJson::object_t&>()) {
    if (fault_.ok()) visit(name, Member(Printable(name, kMaxQuotedBytes), value));
  }
}

template <typename Value>
std::optional<Value> JsonField::As() const {
  std::optional<Value> converted = Convert<Value>(value_);
  if (!converted && given()) Mistyped(TypeName<Value>());
  return converted;
}

template <typename Value>
std::vector<Value> JsonField::AsList() const {
  std::vector<Value> elements;
  if (!ExpectList()) return elements;
  for (const OrderedJson& item : value_) {
    std::optional<Value> element = Convert<Value>(item);
    if (!element) {
      Item(elements.size()).Mistyped(TypeName<Value>());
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

std::string JsonField::Dump() const { return value_.dump(); }

const JsonField& JsonField::Required() const {
  if (!given()) Refuse("is required");
  return *this;
}

void JsonField::Refuse(std::string_view complaint) const {
  if (fault_.ok()) fault_ = BadField(path_, "{}", complaint);
}

void JsonField::Mistyped(std::string_view expected) const {
  if (!fault_.ok()) return;
  Refuse(fmt::format("must be {}, not {}", expected,
                     value_.is_structured() ? fmt::format("an {}", value_.type_name())
                                            : Printable(Dump(), kMaxQuotedBytes)));
}

JsonField JsonField::Item(size_t index) const {
  return {value_[index], fmt::format("{}[{}]", path_, index), fault_};
}

JsonField JsonField::Member(std::string_view name, const OrderedJson& value) const {
  return {value, (path_.empty() ? "" : path_ + ".").append(name), fault_};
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

}  // namespace conclave
