#include "text/jinja/access.h"

#include <algorithm>

#include "base/unicode.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/loop.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

const Value* FindMember(const Value& object, const Value& key) {
  if (!object.is(Type::kDict) && !object.is(Type::kNamespace)) return nullptr;
  return FindEntry(object.entries(), key);
}

// Counts from the nearer end, since templates mostly look at the first or last character.
Value CharacterAt(std::string_view text, int64_t index) {
  size_t start = index < 0 ? text.size() : OffsetOf(text, index);
  for (; index < 0 && start > 0; ++index) {
    Budget::Spend(1);
    PreviousCharacter(text, start);
  }
  if (index < 0 || start == text.size()) return {};
  return text.substr(start, OffsetOf(text.substr(start), 1));
}

Value ElementAt(const Items& items, int64_t index) {
  if (index < 0) index += std::ssize(items);
  return index >= 0 && index < std::ssize(items) ? items[index] : Value();
}

struct Slice {
  Slice(int64_t size, const Value& start, const Value& stop, const Value& stride)
      : step(stride.is(Type::kNone) ? 1 : stride.clamped_integer()) {
    if (step == 0) Fail("a slice's step cannot be zero");
    const int64_t lowest = step > 0 ? 0 : -1;
    const int64_t highest = size + lowest;
    const auto resolve = [&](const Value& bound, int64_t fallback) {
      if (bound.is(Type::kNone)) return fallback;
      const int64_t index = bound.clamped_integer();
      return std::clamp(index < 0 ? index + size : index, lowest, highest);
    };
    first = resolve(start, step > 0 ? lowest : highest);
    const int64_t distance = resolve(stop, step > 0 ? highest : lowest) - first;
    count = std::max<int64_t>(0, (distance + step - (step > 0 ? 1 : -1)) / step);
  }

  int64_t step;
  int64_t first;
  int64_t count;
};

std::string SliceText(std::string_view text, const Slice& slice) {
  if (slice.count == 0) return "";
  const int64_t span = ((slice.count - 1) * std::abs(slice.step)) + 1;
  text.remove_prefix(OffsetOf(text, slice.step > 0 ? slice.first : slice.first - span + 1));
  text = text.substr(0, OffsetOf(text, span));
  if (slice.step == 1) return std::string(text);
  std::string picked;
  for (; !text.empty(); text.remove_prefix(OffsetOf(text, std::abs(slice.step)))) {
    picked += text.substr(0, OffsetOf(text, 1));
  }
  return slice.step > 0 ? picked : Reverse(picked);
}

}  // namespace

Value GetAttribute(const Value& object, const Value& name) {
  object.RequireDefined();
  if (object.is(Type::kLoop)) return object.loop().Attribute(name);
  if (const Builtin method = FindMethod(object.type(), name.string())) {
    return Value::Function(
        [method, object](const Arguments& arguments) { return method(object, arguments); }, object);
  }
  const Value* member = FindMember(object, name);
  return member != nullptr ? *member : Value::Undefined(name);
}

Value GetItem(const Value& object, const Value& key) {
  object.RequireDefined();
  if (const Value* member = FindMember(object, key)) return *member;
  if (key.is(Type::kString)) return GetAttribute(object, key);
  if (!key.is_integral()) return {};
  if (object.is(Type::kString)) return CharacterAt(object.string(), key.clamped_integer());
  return object.is_list_or_tuple() ? ElementAt(object.items(), key.clamped_integer()) : Value();
}

Value GetSlice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is(Type::kString) && !object.is_list_or_tuple()) object.Reject("something to slice");
  const Slice slice(static_cast<int64_t>(Length(object)), start, stop, step);
  if (object.is(Type::kString)) return SliceText(object.string(), slice);
  Items items;
  items.reserve(slice.count);
  for (int64_t index = 0; index < slice.count; ++index) {
    items.push_back(object.items()[slice.first + (index * slice.step)]);
  }
  return Value::List(std::move(items), object.type());
}

size_t Length(const Value& value) {
  if (value.is(Type::kUndefined)) return 0;
  if (value.is(Type::kDict)) return value.entries().size();
  if (value.has_items() && !value.is(Type::kGenerator)) return value.items().size();
  if (!value.is(Type::kString)) value.Reject("something that has a length");
  Budget::Spend(value.string().size() / 16);
  return CountCharacters(value.string());
}

Value Iterate(const Value& iterable) {
  if (iterable.has_items()) return iterable;
  Items items;
  if (iterable.is(Type::kDict)) {
    for (const auto& entry : iterable.entries()) items.push_back(entry.first);
  } else if (iterable.is(Type::kString)) {
    for (std::string_view text = iterable.string(); !text.empty();) {
      items.emplace_back(text.substr(0, OffsetOf(text, 1)));
      text.remove_prefix(items.back().string().size());
    }
  } else if (!iterable.is(Type::kUndefined)) {
    iterable.Reject("something to iterate over");
  }
  return Value::List(std::move(items));
}

Items Pairs(const Value& dict) {
  if (!dict.is(Type::kDict)) dict.Reject("a dict");
  Items pairs;
  for (const auto& [key, value] : dict.entries()) {
    pairs.push_back(Value::List({key, value}, Type::kTuple));
  }
  return pairs;
}

}  // namespace conclave::text::jinja
