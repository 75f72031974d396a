// How the numbers of a shape are written.
#pragma once

#include <vector>

#include "grammar/schema/automaton.h"
#include "grammar/schema/shape.h"

namespace conclave {

// Each numeral of each automaton fits the shape, which must not list its values. Where there is a
// bound, a numeral has at most six decimals and no exponent.
//
// Validators that divide in binary find that 0.07 is no multiple of 0.01. If `strict`, such a
// `multipleOf` is refused.
std::vector<Automaton> NumeralsOf(const Shape& number, bool strict);

}  // namespace conclave
