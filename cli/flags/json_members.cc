#include "cli/flags/json_members.h"

#include <algorithm>

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::cli {
namespace {

std::string Dump(const OrderedJson& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace);
}

absl::StatusOr<OrderedJson> ParseObject(std::string_view text) {
  ASSIGN_OR_RETURN(OrderedJson object, ParseOrderedJson(text));
  if (!object.is_object()) return InvalidArgument("expected a JSON object");
  return object;
}

}  // namespace

std::string QuoteJson(std::string_view text) { return Dump(text); }

absl::StatusOr<std::string> WithKey(std::string_view object, std::string key,
                                    const std::string& value) {
  ASSIGN_OR_RETURN(OrderedJson root, ParseObject(object.empty() ? "{}" : object));
  const bool appends = key.ends_with('+');
  if (appends) key.pop_back();

  OrderedJson* place = &root;
  for (const absl::string_view part : absl::StrSplit(key, '.')) {
    if (part.empty() || !(place->is_object() || place->is_null())) {
      return InvalidArgument("the key \"{}\" cannot be set", Printable(key));
    }
    place = &(*place)[std::string(part)];
  }
  if (appends) {
    if (!place->is_array()) *place = OrderedJson::array();
    for (const absl::string_view item : absl::StrSplit(value, ',')) {
      place->push_back(std::string(item));
    }
  } else if (value == "True" || value == "False") {
    // As a string, Python's False would be true in a chat template.
    *place = value == "True";
  } else {
    *place = ParseOrderedJson(value).value_or(OrderedJson(value));
  }
  return Dump(root);
}

absl::StatusOr<std::string> WithoutKey(std::string_view object, const std::string& key) {
  ASSIGN_OR_RETURN(OrderedJson root, ParseObject(object));
  root.erase(key);
  return Dump(root);
}

absl::StatusOr<std::map<std::string, std::string>> MembersOf(std::string_view object) {
  ASSIGN_OR_RETURN(const OrderedJson root, ParseObject(object));
  std::map<std::string, std::string> members;
  for (const auto& [key, value] : root.get_ref<const OrderedJson::object_t&>()) {
    members[key] = value.is_string() ? value.get<std::string>() : Dump(value);
  }
  return members;
}

absl::StatusOr<std::vector<std::string>> StringsOf(std::string_view list) {
  const OrderedJson items = ParseOrderedJson(list).value_or(OrderedJson());
  const auto is_string = [](const OrderedJson& item) { return item.is_string(); };
  if (!items.is_array() || !std::all_of(items.begin(), items.end(), is_string)) {
    return InvalidArgument(R"(expected a JSON list of strings, such as ["a", "b"])");
  }
  return items.get<std::vector<std::string>>();
}

}  // namespace conclave::cli
