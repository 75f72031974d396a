#include "grammar/schema/shape.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "base/printable.h"
#include "base/unicode.h"
#include "grammar/schema/refusal.h"

namespace conclave::grammar {
namespace {

using Values = std::vector<const OrderedJson*>;
using Restrictions = std::vector<Restriction>;

// In the order of JsonType.
constexpr std::string_view kTypeNames[] = {"object", "array",   "string",
                                           "number", "boolean", "null"};
constexpr std::pair<const char*, const char*> kSizeKeywords[] = {
    {"minProperties", "maxProperties"}, {"minItems", "maxItems"}, {"minLength", "maxLength"}};

const OrderedJson kFalse = false;
const OrderedJson kTrue = true;
const OrderedJson kNull;

bool NamesType(const OrderedJson& schema, std::string_view wanted) {
  bool found = false;
  // A value that is not an array iterates as itself.
  for (const OrderedJson& each : schema.at("type")) {
    const std::string& name = NameIn(each, "type");
    if (name != "integer" && std::ranges::count(kTypeNames, name) == 0) {
      RefuseSchema("`type` has the unknown name \"{}\"", Printable(name, 40));
    }
    found |= name == wanted;
  }
  return found;
}

// Keeps the values that are among `others`, or else those that are not.
void Sift(Values& values, const Values& others, bool among) {
  const auto less = [](const OrderedJson* first, const OrderedJson* second) {
    return first->is_number() ? NumberOf(*first) < NumberOf(*second) : *first < *second;
  };
  const std::set<const OrderedJson*, decltype(less)> set(others.begin(), others.end());
  std::erase_if(values, [&](const OrderedJson* value) { return set.contains(value) != among; });
}

bool FitsText(const Shape& shape, const std::string& text) {
  const auto length = static_cast<int64_t>(CountCharacters(text));
  const auto fits = [&](const auto& each) { return each.subject->Accepts(text) == each.holds; };
  return length >= shape.min_size && length <= shape.max_size &&
         std::ranges::all_of(shape.patterns, fits);
}

bool IsBelow(Bound low, Bound high) {
  return low.value < high.value || (low.value == high.value && !low.exclusive && !high.exclusive);
}

bool FitsNumber(const Shape& shape, long double number) {
  const auto fits = [&](const Demand<long double>& divisor) {
    if (divisor.subject == std::floor(divisor.subject)) {
      return (std::fmod(number, divisor.subject) == 0) == divisor.holds;
    }
    const double quotient = static_cast<double>(number) / static_cast<double>(divisor.subject);
    return (quotient == std::floor(quotient)) == divisor.holds;
  };
  return (!shape.low || IsBelow(*shape.low, {number})) &&
         (!shape.high || IsBelow({number}, *shape.high)) &&
         shape.whole != (number != std::floor(number)) && std::ranges::all_of(shape.divisors, fits);
}

void AddSizes(const OrderedJson& schema, JsonType type, Restrictions& all) {
  const auto [min_keyword, max_keyword] = kSizeKeywords[static_cast<size_t>(type)];
  // Each is a size that must be reached, or must not.
  const auto add = [&](int64_t size, bool reached) {
    all.emplace_back([=](Shape& shape, bool holds) {
      if (holds == reached) shape.min_size = std::max(shape.min_size, size);
      if (holds != reached) shape.max_size = std::min(shape.max_size, size - 1);
    });
  };
  if (const auto min = CountKeyword(schema, min_keyword)) add(*min, true);
  if (const auto max = CountKeyword(schema, max_keyword)) add(*max + 1, false);
}

void AddBounds(const OrderedJson& schema, const char* inclusive, const char* exclusive, bool is_low,
               Restrictions& all) {
  const auto add = [&](Bound bound) {
    all.emplace_back([=](Shape& shape, bool holds) {
      const Bound edge{bound.value, bound.exclusive == holds};
      is_low == holds ? shape.Raise(edge) : shape.Lower(edge);
    });
  };
  // In draft 4 and OpenAPI 3.0, the second keyword is a flag on the first.
  const OrderedJson* flag = Keyword(schema, exclusive);
  const bool is_flag = flag != nullptr && flag->is_boolean();
  if (const auto value = NumberKeyword(schema, inclusive)) add({*value, is_flag && *flag == true});
  if (const auto value = is_flag ? std::nullopt : NumberKeyword(schema, exclusive)) {
    add({*value, true});
  }
}

void AddNumberRestrictions(const OrderedJson& schema, Restrictions& all) {
  AddBounds(schema, "minimum", "exclusiveMinimum", /*is_low=*/true, all);
  AddBounds(schema, "maximum", "exclusiveMaximum", /*is_low=*/false, all);
  if (const std::optional<long double> divisor = NumberKeyword(schema, "multipleOf")) {
    if (*divisor <= 0) RefuseSchema("`multipleOf` must be above 0");
    all.emplace_back(
        [=](Shape& shape, bool holds) { shape.divisors.push_back({*divisor, holds}); });
  }
  if (Keyword(schema, "type") == nullptr || NamesType(schema, "number")) return;
  all.emplace_back([](Shape& shape, bool holds) {
    if (shape.whole == !holds) shape.values.emplace();
    shape.whole = holds;
  });
}

}  // namespace

Shape Shape::Of(JsonType type) {
  Shape shape{type};
  if (type == JsonType::kBoolean) shape.values = {&kTrue, &kFalse};
  if (type == JsonType::kNull) shape.values = Values{&kNull};
  return shape;
}

void Shape::Raise(Bound bound) {
  if (!low || bound.value > low->value || (bound.value == low->value && bound.exclusive)) {
    low = bound;
  }
}

void Shape::Lower(Bound bound) {
  if (!high || bound.value < high->value || (bound.value == high->value && bound.exclusive)) {
    high = bound;
  }
}

void Shape::Require(const std::string& name) {
  if (!Requires(name)) required.push_back(name);
}

void Shape::Forbid(const std::string& name) { members[name] = {{&kFalse}}; }

bool Shape::Requires(const std::string& name) const {
  return std::ranges::find(required, name) != required.end();
}

bool Shape::Settle() {
  if (values) {
    Sift(*values, excluded, /*among=*/false);
    std::erase_if(*values, [&](const OrderedJson* value) {
      if (value->is_string()) return !FitsText(*this, value->get_ref<const std::string&>());
      return value->is_number() && !FitsNumber(*this, NumberOf(*value));
    });
    *this = {type, named, hinted, std::move(denied), std::move(values)};
    return !values->empty();
  }
  const auto is_forbidden = [&](const std::string& name) {
    const auto found = members.find(name);
    return found != members.end() && found->second.front().subject == &kFalse;
  };
  return std::max<int64_t>(min_size, std::ssize(required)) <= max_size &&
         (!low || !high || IsBelow(*low, *high)) && std::ranges::none_of(required, is_forbidden);
}

JsonType TypeOf(const OrderedJson& value) {
  return static_cast<JsonType>(std::ranges::find(kTypeNames, value.type_name()) - kTypeNames);
}

std::vector<Restriction> RestrictionsOf(const OrderedJson& schema, JsonType type,
                                        SchemaDocument& document) {
  Restrictions all;
  if (type <= JsonType::kString) AddSizes(schema, type, all);
  if (type == JsonType::kNumber) AddNumberRestrictions(schema, all);
  if (const std::string* pattern =
          type == JsonType::kString ? TextKeyword(schema, "pattern") : nullptr) {
    all.emplace_back([texts = &document.Matching(*pattern)](Shape& shape, bool holds) {
      shape.patterns.push_back({texts, holds});
    });
  }
  if (type <= JsonType::kArray) return all;
  for (const Values& listed : ListsOfValues(schema, type)) {
    all.emplace_back([listed](Shape& shape, bool holds) {
      if (!holds) {
        shape.excluded.insert(shape.excluded.end(), listed.begin(), listed.end());
      } else if (shape.values) {
        Sift(*shape.values, listed, /*among=*/true);
      } else {
        shape.values = listed;
      }
    });
  }
  return all;
}

bool AllowsType(const OrderedJson& schema, JsonType type) {
  return Keyword(schema, "type") == nullptr ||
         NamesType(schema, kTypeNames[static_cast<size_t>(type)]) ||
         (type == JsonType::kNumber && NamesType(schema, "integer"));
}

std::vector<Values> ListsOfValues(const OrderedJson& schema, JsonType type) {
  std::vector<Values> lists;
  if (schema.contains("const")) lists.push_back({&schema["const"]});
  if (Keyword(schema, "enum") != nullptr) {
    Values& values = lists.emplace_back();
    for (const OrderedJson& value : ListKeyword(schema, "enum")) values.push_back(&value);
  }
  for (Values& values : lists) {
    std::erase_if(values, [&](const OrderedJson* value) { return TypeOf(*value) != type; });
  }
  return lists;
}

}  // namespace conclave::grammar
