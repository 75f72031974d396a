#include "grammar/schema/numeral_order.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

#include "grammar/schema/refusal.h"

namespace conclave::grammar {
namespace {

// No numeral is as large as the first, or between 0 and the second.
constexpr double kLargest = 1e40;
constexpr double kSmallest = 1e-20;

// A state of the automaton is known by its sign, its place and its order.
class Comparison {
 public:
  // `bound` is a numeral with no exponent, and may itself be written.
  Comparison(Side side, std::string_view bound)
      : side_(side),
        sign_(bound.starts_with('-') ? -1 : 1),
        digits_(bound.substr(sign_ < 0 ? 1 : 0)),
        point_(static_cast<int>(std::min(digits_.find('.'), digits_.size()))) {
    if (point_ == std::ssize(digits_)) digits_ += '.';
  }

  Automaton Numerals() const {
    return Explore({1, 0, 0}, [&](const StateKey& key, const StateIndex& target) {
      if (key.empty()) return Automaton::State{true, {{0, kLastCharacter, target(key)}}};
      return StateAt(key[0], key[1], key[2], target);
    });
  }

 private:
  // `place` is an index into the bound's digits. `order` compares those before it.
  Automaton::State StateAt(int sign, int place, int order, const StateIndex& target) const {
    const int whole_order = place < point_ ? -1 : order;
    const bool falls_short = digits_.find_first_not_of("0.", place) != std::string::npos;
    const int magnitude = whole_order == 0 && falls_short ? -1 : whole_order;
    Automaton::State state{(sign == sign_ ? sign * magnitude : sign) * side_ >= 0};
    if (place == 0) state.edges.push_back({'-', '-', target({-1, 0, 0})});
    if (place <= point_) state.edges.push_back({'.', '.', target({sign, point_ + 1, whole_order})});
    for (char32_t digit = '0'; digit <= '9'; ++digit) {
      state.edges.push_back(
          {digit, digit, target(After(static_cast<char>(digit), sign, place, order))});
    }
    if (state.accepts) state.edges.push_back({'E', 'e', target({})});
    return state;
  }

  StateKey After(char digit, int sign, int place, int order) const {
    if (place == point_) return {sign, place, 1};
    const bool is_inside = place < std::ssize(digits_);
    if (order == 0) order = std::clamp(digit - (is_inside ? digits_[place] : '0'), -1, 1);
    return {sign, is_inside ? place + 1 : place, order};
  }

  const Side side_;
  const int sign_;
  std::string digits_;
  const int point_;
};

// It takes the fewest digits that give the same value back.
template <typename Number>
Automaton NumeralsFrom(Side side, Number bound) {
  if (side * bound >= kLargest) {
    RefuseSchema("a `minimum` or `maximum` of over {} digits cannot be enforced", kMaxWholeDigits);
  }
  if (side * bound <= -kLargest) return AnyText();
  std::array<char, 64> text{};
  // Adding zero takes the sign off a zero.
  char* const end =
      std::to_chars(text.begin(), text.end(), bound + 0, std::chars_format::fixed).ptr;
  return Comparison(side, {text.data(), end}).Numerals();
}

}  // namespace

Automaton IntegersOn(Side side, Bound bound) {
  const long double edge =
      bound.exclusive ? std::nextafter(bound.value, side * HUGE_VALL) : bound.value;
  return NumeralsFrom(side, side == kAbove ? std::ceil(edge) : std::floor(edge));
}

Automaton DecimalsOn(Side side, Bound bound) {
  auto edge = static_cast<double>(bound.value);
  if (side * edge < side * bound.value || (bound.exclusive && edge == bound.value)) {
    edge = std::nextafter(edge, side * HUGE_VAL);
  }
  if (std::abs(edge) < kSmallest) edge = side * edge > 0 ? side * kSmallest : 0;
  return NumeralsFrom(side, edge);
}

}  // namespace conclave::grammar
