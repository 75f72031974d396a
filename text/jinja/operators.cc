#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/access.h"
#include "text/jinja/error.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

bool BothIntegral(const Value& left, const Value& right) {
  return left.is_integral() && right.is_integral();
}

// Leaves room for one more sum, so that only products need a check of their own.
Integer Bounded(Integer value, bool overflowed = false) {
  constexpr Integer kLimit = Integer{1} << 120;
  if (overflowed || value > kLimit || value < -kLimit) Fail("an integer is too large");
  return value;
}

Integer Product(Integer left, Integer right) {
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(left, right, &product);
  return Bounded(product, overflowed);
}

void RequireDivisor(const Value& divisor) {
  if (divisor.number() == 0) Fail("division by zero");
}

// Python's remainder has the sign of the divisor.
template <typename Number>
Number WithSignOf(Number divisor, Number remainder) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

Value AddStrings(const Value& left, const Value& right) {
  if (!left.is_markup() && !right.is_markup()) {
    return (StringBuilder() << left.string() << right.string()).Finish();
  }
  return Value::Markup(
      (StringBuilder() << EscapeHtml(left).string() << EscapeHtml(right).string()).Finish());
}

Value Repeat(const Value& sequence, int64_t count) {
  if (sequence.is(Type::kString)) {
    StringBuilder text;
    text.Repeat(sequence.string(), count);
    return text.Finish();
  }
  Items items;
  Reservation reservation;
  for (; count > 0 && !sequence.items().empty(); --count) {
    reservation.Grow(2 * sequence.items().size() * sizeof(Value));
    items.insert(items.end(), sequence.items().begin(), sequence.items().end());
  }
  return Value::List(std::move(items), sequence.type());
}

bool EqualDicts(const Entries& left, const Entries& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = FindEntry(right, entry.first);
           return other != nullptr && Equal(entry.second, *other);
         });
}

}  // namespace

Value Add(const Value& left, const Value& right) {
  if (BothIntegral(left, right)) return Bounded(left.integer() + right.integer());
  if (left.is_number()) return left.number() + right.number();
  if (!left.is(Type::kString) && !left.is_list_or_tuple()) left.Reject("something to add to");
  if (right.type() != left.type()) right.Reject(fmt::format("{} to add", left.type_name()));
  if (left.is(Type::kString)) return AddStrings(left, right);
  Items items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value::List(std::move(items), left.type());
}

Value Subtract(const Value& left, const Value& right) {
  if (BothIntegral(left, right)) return Bounded(left.integer() - right.integer());
  return left.number() - right.number();
}

Value Multiply(const Value& left, const Value& right) {
  if (BothIntegral(left, right)) return Product(left.integer(), right.integer());
  if (left.is(Type::kString) || left.is_list_or_tuple()) {
    return Repeat(left, right.clamped_integer());
  }
  if (right.is(Type::kString) || right.is_list_or_tuple()) return Multiply(right, left);
  return left.number() * right.number();
}

Value Divide(const Value& left, const Value& right) {
  RequireDivisor(right);
  return left.number() / right.number();
}

Value FloorDivide(const Value& left, const Value& right) {
  if (!left.is_number()) left.Reject("a number");
  const Value multiple = Subtract(left, Modulo(left, right));
  if (BothIntegral(left, right)) return multiple.integer() / right.integer();
  return std::round(multiple.number() / right.number());
}

Value Modulo(const Value& left, const Value& right) {
  if (left.is(Type::kString)) return FormatWithPercent(left.string(), right);
  RequireDivisor(right);
  if (BothIntegral(left, right)) {
    return WithSignOf(right.integer(), left.integer() % right.integer());
  }
  return WithSignOf(right.number(), std::fmod(left.number(), right.number()));
}

Value Power(const Value& left, const Value& right) {
  if (right.number() < 0) RequireDivisor(left);
  if (!BothIntegral(left, right) || right.integer() < 0) {
    return std::pow(left.number(), right.number());
  }
  Integer power = 1;
  for (int64_t count = right.clamped_integer(); count > 0; --count) {
    Budget::Spend(1);
    power = Product(power, left.integer());
  }
  return power;
}

Value Concatenate(const Value& left, const Value& right) {
  StringBuilder text;
  Print(left, text);
  Print(right, text);
  return text.Finish();
}

bool Equal(const Value& left, const Value& right) {
  Budget::Spend(1);
  if (BothIntegral(left, right)) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.type() != right.type()) return false;
  if (left.is(Type::kUndefined) || left.IsSameObject(right)) return true;
  if (left.is(Type::kString)) {
    if (left.string().size() == right.string().size()) Budget::SpendOnCopy(left.string().size());
    return left.string() == right.string();
  }
  if (left.is(Type::kDict)) return EqualDicts(left.entries(), right.entries());
  return left.has_items() && !left.is(Type::kGenerator) &&
         std::ranges::equal(left.items(), right.items(), Equal);
}

bool Less(const Value& left, const Value& right) {
  Budget::Spend(1);
  if (BothIntegral(left, right)) return left.integer() < right.integer();
  if (left.is_number()) return left.number() < right.number();
  if (left.is(Type::kString)) {
    Budget::SpendOnCopy(std::min(left.string().size(), right.string().size()));
    return left.string() < right.string();
  }
  if (!left.is_list_or_tuple()) left.Reject("something that has an order");
  if (right.type() != left.type()) right.Reject(left.type_name());
  const auto [first, second] = std::ranges::mismatch(left.items(), right.items(), Equal);
  return second != right.items().end() && (first == left.items().end() || Less(*first, *second));
}

bool LessOrEqual(const Value& left, const Value& right) {
  return Less(left, right) || Equal(left, right);
}

bool IsIn(const Value& item, const Value& container) {
  if (container.is(Type::kString)) {
    return Find(container.string(), item.string()) != std::string_view::npos;
  }
  if (container.is(Type::kDict)) return FindEntry(container.entries(), item) != nullptr;
  const Value members = Iterate(container);
  return std::ranges::any_of(members.items(), [&](const Value& one) { return Equal(one, item); });
}

Relation FindRelation(std::string_view symbol) {
  using Operand = const Value&;
  if (symbol == "==") return Equal;
  if (symbol == "!=") return [](Operand left, Operand right) { return !Equal(left, right); };
  if (symbol == "<") return Less;
  if (symbol == "<=") return LessOrEqual;
  if (symbol == ">") return [](Operand high, Operand low) { return Less(low, high); };
  if (symbol == ">=") return [](Operand high, Operand low) { return LessOrEqual(low, high); };
  if (symbol == "in") return IsIn;
  if (symbol == "not in") return [](Operand item, Operand all) { return !IsIn(item, all); };
  return nullptr;
}

const Value* FindEntry(const Entries& entries, const Value& key) {
  for (const auto& entry : entries) {
    if (Equal(entry.first, key)) return &entry.second;
  }
  return nullptr;
}

void SetEntry(Entries& entries, const Value& key, Value value) {
  if (key.is(Type::kList) || key.is(Type::kDict) || key.is(Type::kNamespace)) key.Reject("a key");
  const auto entry =
      std::ranges::find_if(entries, [&](const auto& other) { return Equal(other.first, key); });
  if (entry == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    entry->second = std::move(value);
  }
}

}  // namespace conclave::text::jinja
