// What a template can call. Each look-up gives null for a name that is not implemented.
#pragma once

#include <span>
#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace conclave::text::jinja {

// `subject` is what a filter or test is applied to, or a method is called on.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

Builtin FindFilter(std::string_view name);
// The part of the filters that work on sequences.
Builtin FindSequenceFilter(std::string_view name);
Builtin FindTest(std::string_view name);
// Methods that change their object are absent, as in Jinja's immutable sandbox.
Builtin FindMethod(Type type, std::string_view name);
// A function value, or undefined.
Value FindGlobal(const Value& name);

struct NamedBuiltin {
  std::string_view name;
  Builtin function;
};

inline Builtin FindIn(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& entry : table) {
    if (entry.name == name) return entry.function;
  }
  return nullptr;
}

// A builtin made from a function of the subject alone.
template <auto kFunction>
Value WithoutArguments(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return kFunction(subject);
}

}  // namespace conclave::text::jinja
