#include "grammar/schema/contents.h"

#include <algorithm>
#include <set>

namespace conclave::grammar {
namespace {

using GoalInPart = std::function<Goal(const OrderedJson& part)>;

// `name` is null for a member that no `properties` lists.
Goal GoalIn(const OrderedJson& schema, const std::string* name,
            const std::function<bool(const std::string& pattern)>& matches) {
  Goal goal;
  const OrderedJson& properties = ObjectKeyword(schema, "properties");
  if (name != nullptr && properties.contains(*name)) goal.push_back({&properties[*name]});
  for (const auto& [pattern, member] : ObjectKeyword(schema, "patternProperties").items()) {
    if (matches(pattern)) goal.push_back({&member});
  }
  const OrderedJson* others = Keyword(schema, "additionalProperties");
  if (goal.empty() && others != nullptr) goal.push_back({others});
  return goal;
}

// A part that asks nothing of a value leaves it unevaluated, and so does a `const`.
Goal Gather(const Shape& shape, const GoalInPart& goal_in) {
  Goal goal;
  std::set<size_t> evaluating;
  for (size_t index = 0; index < shape.parts.size(); ++index) {
    const Goal more = goal_in(*shape.parts[index]);
    goal.insert(goal.end(), more.begin(), more.end());
    if (!more.empty() && !shape.parts[index]->contains(kValueMark)) evaluating.insert(index);
  }
  // The inner ones come first, and evaluate what they apply to.
  for (const auto& [schema, first_part, end_part] : shape.leftovers) {
    if (evaluating.lower_bound(first_part) != evaluating.lower_bound(end_part)) continue;
    goal.push_back({schema});
    evaluating.insert(first_part);
  }
  return goal;
}

template <typename Key>
Goal WithDemandsOn(const Key& key, const std::map<Key, Goal>& demands, Goal goal) {
  if (const auto found = demands.find(key); found != demands.end()) {
    goal.insert(goal.end(), found->second.begin(), found->second.end());
  }
  return goal;
}

bool AnyPart(const Shape& shape, const std::function<bool(const OrderedJson&)>& holds) {
  return std::ranges::any_of(shape.parts, [&](const OrderedJson* part) { return holds(*part); });
}

}  // namespace

std::vector<std::string> RequiredBy(const OrderedJson& schema) {
  std::vector<std::string> names;
  if (schema.contains("required") && schema["required"].is_boolean()) return names;
  for (const OrderedJson& name : ListKeyword(schema, "required")) {
    names.push_back(NameIn(name, "required"));
  }
  return names;
}

std::vector<std::string> NamesIn(const Shape& object) {
  std::vector<std::string> names;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (seen.insert(name).second) names.push_back(name);
  };
  for (const OrderedJson* part : object.parts) {
    for (const auto& each : ObjectKeyword(*part, "properties").items()) add(each.key());
  }
  std::ranges::for_each(object.required, add);
  return names;
}

bool TakesOtherNames(const Shape& object) {
  const auto lists = [&](const OrderedJson& part) {
    return !ObjectKeyword(part, "properties").empty() ||
           !ObjectKeyword(part, "patternProperties").empty() ||
           (object.is_arguments && part.contains("properties"));
  };
  const auto asks = [](const OrderedJson& part) {
    return part.value("additionalProperties", OrderedJson(false)) != false ||
           part.value("unevaluatedProperties", OrderedJson(false)) != false;
  };
  return !AnyPart(object, lists) || AnyPart(object, asks) ||
         object.min_size > std::ssize(NamesIn(object));
}

bool NeedsSeveralOtherNames(const Shape& object) {
  return object.min_size > std::ssize(NamesIn(object)) + 1;
}

std::vector<std::string> NamePatternsIn(const Shape& object) {
  std::set<std::string> patterns;
  for (const OrderedJson* part : object.parts) {
    for (const auto& each : ObjectKeyword(*part, "patternProperties").items()) {
      patterns.insert(each.key());
    }
  }
  return {patterns.begin(), patterns.end()};
}

Goal GoalOfMember(const OrderedJson& schema, const std::string& name, SchemaDocument& document) {
  return GoalIn(schema, &name, [&](const std::string& pattern) {
    return document.Matching(pattern).Accepts(name);
  });
}

Goal GoalOfMember(const Shape& object, const std::string& name, SchemaDocument& document) {
  const auto in_part = [&](const OrderedJson& part) { return GoalOfMember(part, name, document); };
  return WithDemandsOn(name, object.members, Gather(object, in_part));
}

Goal GoalOfOtherMember(const Shape& object, const std::vector<std::string>& patterns) {
  const auto matches = [&](const std::string& each) {
    return std::ranges::count(patterns, each) > 0;
  };
  return Gather(object, [&](const OrderedJson& part) { return GoalIn(part, nullptr, matches); });
}

Goal GoalOfNames(const Shape& object) {
  Goal goal;
  for (const OrderedJson* part : object.parts) {
    if (const OrderedJson* names = Keyword(*part, "propertyNames")) goal.push_back({names});
  }
  return goal;
}

size_t CountDistinctItems(const Shape& array) {
  size_t count = array.items.empty() ? 0 : array.items.rbegin()->first + 1;
  for (const OrderedJson* part : array.parts) count = std::max(count, PrefixOf(*part).size());
  return count;
}

bool TakesOtherItems(const Shape& array) {
  const auto lists = [](const OrderedJson& part) { return !PrefixOf(part).empty(); };
  const auto asks = [](const OrderedJson& part) { return OtherItemsOf(part) != nullptr; };
  return !AnyPart(array, lists) || AnyPart(array, asks) || !array.leftovers.empty() ||
         std::cmp_greater(array.min_size, CountDistinctItems(array));
}

Goal GoalOfItem(const Shape& array, size_t index) {
  const auto in_part = [&](const OrderedJson& part) {
    const OrderedJson& prefix = PrefixOf(part);
    const OrderedJson* schema = index < prefix.size() ? &prefix[index] : OtherItemsOf(part);
    return schema == nullptr ? Goal() : Goal{{schema}};
  };
  return WithDemandsOn(index, array.items, Gather(array, in_part));
}

}  // namespace conclave::grammar
