// Python's operators.
#pragma once

#include "text/jinja/value.h"

namespace conclave::text::jinja {

using BinaryOperator = Value (*)(const Value& left, const Value& right);

Value Add(const Value& left, const Value& right);
Value Subtract(const Value& left, const Value& right);
Value Multiply(const Value& left, const Value& right);
Value Divide(const Value& left, const Value& right);
Value FloorDivide(const Value& left, const Value& right);
Value Modulo(const Value& left, const Value& right);
Value Power(const Value& left, const Value& right);
// Jinja's ~.
Value Concatenate(const Value& left, const Value& right);

using Relation = bool (*)(const Value& left, const Value& right);

bool Equal(const Value& left, const Value& right);
bool Less(const Value& left, const Value& right);
bool LessOrEqual(const Value& left, const Value& right);
bool IsIn(const Value& item, const Value& container);
// By its symbol, or "in" or "not in". Null if there is none.
Relation FindRelation(std::string_view symbol);

// Null if the key is absent.
const Value* FindEntry(const Entries& entries, const Value& key);
void SetEntry(Entries& entries, const Value& key, Value value);

}  // namespace conclave::text::jinja
