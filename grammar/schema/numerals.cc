#include "grammar/schema/numerals.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>

#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"
#include "grammar/xgrammar_hooks.h"

namespace conclave {
namespace {

constexpr int kDecimals = 6;
constexpr int64_t kMaxModulus = 5000;
constexpr long double kLargest = std::numeric_limits<int64_t>::max();
// Below this, a double tells all numerals with six decimals apart.
constexpr long double kLargestWithDecimals = 1e9;

// A bound that no numeral reaches, such as the largest double, is moved to one that does.
std::optional<int64_t> WholeBound(const std::optional<Bound>& bound, int inwards) {
  if (!bound) return std::nullopt;
  const long double outer = inwards * bound->value;
  const long double inner = bound->exclusive ? std::floor(outer) + 1 : std::ceil(outer);
  if (inner > kLargest) RefuseSchema("a `minimum` or `maximum` beyond 64 bits cannot be enforced");
  return inwards * static_cast<int64_t>(std::max(inner, -kLargest));
}

Automaton Integers(const Shape& number) {
  const std::optional<int64_t> low = WholeBound(number.low, 1);
  const std::optional<int64_t> high = WholeBound(number.high, -1);
  if (low && high && *low > *high) return {};
  return Intersection(TextsMatching(xgrammar::GenerateRangeRegex(low, high)),
                      TextsMatching(R"(^(0|-?[1-9]\d*)$)"));
}

// Numerals with a decimal point.
Automaton Decimals(Shape number) {
  number.Raise({-kLargestWithDecimals, true});
  number.Lower({kLargestWithDecimals, true});
  if (!number.Settle()) return {};
  const Automaton inside = TextsMatching(xgrammar::GenerateFloatRangeRegex(
      static_cast<double>(number.low->value), static_cast<double>(number.high->value),
      number.low->exclusive, number.high->exclusive));
  return Intersection(inside, TextsMatching(number.whole == false ? R"(\.\d*[1-9])" : R"(\.)"));
}

// A divisor as a count of its last decimal place: 0.25 is 25 with a scale of 100.
struct Divisor {
  int64_t modulus = 0;
  int64_t scale = 1;
};

Divisor InDecimals(long double divisor) {
  int64_t scale = 1;
  for (int decimals = 0; decimals <= kDecimals; ++decimals, scale *= 10) {
    const long double scaled = std::round(divisor * scale);
    if (scaled > kMaxModulus) break;
    if (static_cast<double>(scaled) / static_cast<double>(scale) == static_cast<double>(divisor)) {
      return {static_cast<int64_t>(scaled), scale};
    }
  }
  RefuseSchema("a `multipleOf` of {} cannot be enforced", static_cast<double>(divisor));
}

// Among well-formed numerals. A state is known by the remainder of the digits so far, and after the
// point by the factor that they still lack.
Automaton Multiples(Divisor divisor) {
  constexpr int kBeforePoint = 0;
  const auto scale = static_cast<int>(divisor.scale);
  return Explore({0, kBeforePoint}, [&](const StateKey& key, const StateIndex& target) {
    const int64_t remainder = key[0];
    const bool has_point = key[1] != kBeforePoint;
    Automaton::State state{remainder * (has_point ? key[1] : scale) % divisor.modulus == 0};
    if (!has_point) state.edges = {{'-', '-', target(key)}, {'.', '.', target({key[0], scale})}};
    if (key[1] == 1) {
      state.edges.push_back({'0', '0', target(key)});
      return state;
    }
    for (char32_t digit = '0'; digit <= '9'; ++digit) {
      const auto next = static_cast<int>((remainder * 10 + (digit - '0')) % divisor.modulus);
      state.edges.push_back({digit, digit, target({next, key[1] / 10})});
    }
    return state;
  });
}

Automaton WithDivisors(Automaton numerals, const Shape& number, bool strict) {
  for (const auto& [value, holds] : number.divisors) {
    const Divisor divisor = InDecimals(value);
    if (strict && std::fmod(value * (1 << kDecimals), 1) != 0) {
      RefuseSchema("a `multipleOf` of {} cannot be enforced, since binary numbers do not hold it",
                   static_cast<double>(value));
    }
    numerals =
        holds ? Intersection(numerals, Multiples(divisor)) : Without(numerals, Multiples(divisor));
  }
  return numerals;
}

// A numeral that overflows a double is no number to most readers. Counting digits multiplies the
// states, so it is not done for a large divisor.
Automaton WithFewDigits(const Automaton& integers) {
  constexpr int kMaxLength = 40;
  constexpr size_t kMaxStates = 600;
  return WithLength(integers, 0, kMaxLength, kMaxStates).value_or(integers);
}

// The stretches between the excluded values.
Shapes Stretches(Shape number) {
  std::set<long double> gaps;
  for (const OrderedJson* value : number.excluded) gaps.insert(NumberOf(*value));
  number.excluded.clear();
  Shapes stretches;
  for (const long double gap : gaps) {
    stretches.emplace_back(number).Lower({gap, true});
    number.Raise({gap, true});
  }
  stretches.push_back(number);
  std::erase_if(stretches, [](Shape& each) { return !each.Settle(); });
  return stretches;
}

}  // namespace

std::vector<Automaton> NumeralsOf(const Shape& number, bool strict) {
  if (!number.low && !number.high && !number.whole && number.divisors.empty() &&
      number.excluded.empty()) {
    return {TextsMatching(R"(^-?(0|[1-9]\d{0,39})(\.\d+)?([eE](-\d{1,3}|\+?1?\d?\d))?$)")};
  }
  std::vector<Automaton> all;
  for (const Shape& stretch : Stretches(number)) {
    if (number.whole != false) {
      all.push_back(WithFewDigits(WithDivisors(Integers(stretch), number, strict)));
    }
    if (number.whole != true) all.push_back(WithDivisors(Decimals(stretch), number, strict));
  }
  return all;
}

}  // namespace conclave
