// How the numbers of a shape are written.
#pragma once

#include <vector>

#include "grammar/schema/automaton.h"
#include "grammar/schema/shape.h"

namespace conclave::grammar {

// Each numeral of each automaton fits the shape, which must not list its values. Counting digits
// multiplies the states, so under a large divisor an integer may have any number of them.
//
// Validators that divide in binary find that 0.07 is no multiple of 0.01. If `strict`, such a
// `multipleOf` is refused.
std::vector<Automaton> NumeralsOf(const Shape& number, bool strict);

}  // namespace conclave::grammar
