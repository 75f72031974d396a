// What the shape of an object or array asks of the values inside it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "grammar/schema/shape.h"

namespace conclave::grammar {

// The names in `required`. Draft 3's flag of that name lists none.
std::vector<std::string> RequiredBy(const OrderedJson& schema);

// The names that the shape lists or requires, in the order in which they are written.
std::vector<std::string> NamesIn(const Shape& object);
// An object that lists `properties` or `patternProperties` gets no others unless it asks for them.
// An empty list is how some clients write a dictionary, but also a tool that takes no arguments.
bool TakesOtherNames(const Shape& object);
// Whether `minProperties` needs two or more names that are not listed.
bool NeedsSeveralOtherNames(const Shape& object);
std::vector<std::string> NamePatternsIn(const Shape& object);

// What one schema asks of a member.
Goal GoalOfMember(const OrderedJson& schema, const std::string& name, SchemaDocument& document);
Goal GoalOfMember(const Shape& object, const std::string& name, SchemaDocument& document);
// For a member that is not listed, and whose name matches just these patterns.
Goal GoalOfOtherMember(const Shape& object, const std::vector<std::string>& patterns);
Goal GoalOfNames(const Shape& object);

// From this index on, all items have the same goal.
size_t CountDistinctItems(const Shape& array);
// An array that lists its first items gets no others unless it asks for them.
bool TakesOtherItems(const Shape& array);
Goal GoalOfItem(const Shape& array, size_t index);

}  // namespace conclave::grammar
