#pragma once

#include "text/jinja/error.h"
#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace conclave::text::jinja {

// Counts a step, and a level of the stack that expressions, statements and macro calls share.
Nesting Descend();

Value Evaluate(const Expression& expression, const Scope& scope);
void Assign(const Expression& target, const Value& value, Scope& scope);

}  // namespace conclave::text::jinja
