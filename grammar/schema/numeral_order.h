// Compares numerals with a bound, digit by digit.
#pragma once

#include "grammar/schema/automaton.h"
#include "grammar/schema/shape.h"

namespace conclave::grammar {

// Which way the allowed numbers lie from a bound, as a sign.
using Side = int;
inline constexpr Side kBelow = -1;
inline constexpr Side kAbove = 1;

inline constexpr int kMaxWholeDigits = 40;
inline constexpr int kMaxDecimals = 20;

// These judge only numerals that are well formed and within the two limits above, so intersect them
// with a pattern. They refuse a bound that no such numeral reaches.
Automaton IntegersOn(Side side, Bound bound);
// The numerals keep to the bound when they are read as doubles, too. An exponent is not heeded.
Automaton DecimalsOn(Side side, Bound bound);

}  // namespace conclave::grammar
