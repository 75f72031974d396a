#include "grammar/schema/numerals.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string>

#include "grammar/schema/numeral_order.h"
#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"

namespace conclave::grammar {
namespace {

constexpr int kDecimals = 6;
constexpr int64_t kMaxModulus = 5000;
constexpr int kMaxExponent = 99;

Automaton Within(const Shape& number, std::string_view pattern, Automaton (*on)(Side, Bound)) {
  Automaton numerals = TextsMatching(fmt::format("^({})$", pattern));
  if (number.low) numerals = Intersection(numerals, on(kAbove, *number.low));
  if (number.high) numerals = Intersection(numerals, on(kBelow, *number.high));
  return numerals;
}

// The exponents that keep any number from 1 to 10 within the bounds, if it is so itself. Others
// would let the model begin a number that is out of range, which it seldom brings back. The bounds
// are those nearer to and farther from zero, with the sign that makes them positive.
std::string Exponents(std::optional<long double> near, bool has_far) {
  std::string exponents = has_far ? "[]" : R"(\+?\d?\d)";
  if (!near || *near <= 0) return exponents + R"(|-\d?\d)";
  for (int power = 1; power <= kMaxExponent && std::pow(10.0L, -power) > *near; ++power) {
    exponents += fmt::format("|-{}{}", power < 10 ? "0?" : "", power);
  }
  return exponents;
}

// The pattern of the numerals that have a point or an exponent.
std::string DecimalPattern(const Shape& number) {
  // A double tells all of these apart, so its value is whole, or a multiple, if theirs is.
  const std::string exact = fmt::format(R"(-?(0|[1-9]\d{{0,8}})\.\d{{0,{}}})", kDecimals - 1);
  if (number.whole == false) return exact + "[1-9]";
  if (!number.divisors.empty()) return exact + R"(\d)";
  constexpr int kBriefDigits = 13;
  const std::string decimals =
      fmt::format(R"(\.\d{{1,{}}})", number.brief ? kBriefDigits : kMaxDecimals);
  const auto value_of = [](const std::optional<Bound>& bound, int sign) {
    return bound ? std::optional(sign * bound->value) : std::nullopt;
  };
  return fmt::format(R"(-?(0|[1-9]\d{{0,{1}}}){0}|[1-9]({0})?[eE]({2})|-[1-9]({0})?[eE]({3}))",
                     decimals, (number.brief ? kBriefDigits : kMaxWholeDigits) - 1,
                     Exponents(value_of(number.low, 1), number.high.has_value()),
                     Exponents(value_of(number.high, -1), number.low.has_value()));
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

Automaton Integers(const Shape& number, bool strict) {
  Automaton integers = WithDivisors(Within(number, R"(0|-?[1-9]\d*)", IntegersOn), number, strict);
  constexpr size_t kMaxStates = 600;
  return WithLength(integers, 0, kMaxWholeDigits, kMaxStates).value_or(std::move(integers));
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
    if (number.whole != false) all.push_back(Integers(stretch, strict));
    if (number.whole == true) continue;
    const Automaton decimals = Within(stretch, DecimalPattern(stretch), DecimalsOn);
    all.push_back(WithDivisors(decimals, number, strict));
  }
  return all;
}

}  // namespace conclave::grammar
