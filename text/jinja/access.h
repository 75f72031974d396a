// Looking inside values.
#pragma once

#include <cstddef>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

// `object.name` prefers a method to an entry, and `object[key]` an entry to a method. What is not
// there is undefined, but looking inside the undefined is an error.
Value GetAttribute(const Value& object, const Value& name);
Value GetItem(const Value& object, const Value& key);
// Bounds that were left out are none.
Value GetSlice(const Value& object, const Value& start, const Value& stop, const Value& step);

size_t Length(const Value& value);
// A value that has items: those that a for loop over `iterable` visits.
Value Iterate(const Value& iterable);
// A dict's (key, value) tuples.
Items Pairs(const Value& dict);

}  // namespace conclave::text::jinja
