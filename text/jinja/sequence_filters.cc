// The filters of lists and dicts.
#include <algorithm>

#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

// A filter's `attribute` argument: an index, a path such as "function.name", or none for the item.
class AttributePath {
 public:
  explicit AttributePath(const Value& attribute) {
    if (attribute.is(Type::kNone)) return;
    keys_ = attribute.is(Type::kString) ? Split(attribute.string(), ".", -1) : Items{attribute};
    for (Value& key : keys_) {
      if (!key.is(Type::kString) || !key.IsTrue()) continue;
      if (key.string().find_first_not_of("0123456789") == std::string::npos) {
        key = FindFilter("int")(key, {});
      }
    }
  }

  Value Of(Value item, const Value& fallback = Value::None()) const {
    Budget::Spend(1 + keys_.size());
    for (const Value& key : keys_) {
      item = GetItem(item, key);
      if (item.is(Type::kUndefined) && !fallback.is(Type::kNone)) item = fallback;
    }
    return item;
  }

 private:
  Items keys_;
};

// Each item after the key that it is compared by.
Entries WithKeys(const Value& iterable, const Value& attribute, const Value& case_sensitive) {
  const AttributePath path(attribute);
  const Value list = Iterate(iterable);
  Entries keyed;
  for (const Value& item : list.items()) {
    const Value key = path.Of(item);
    const bool folds = key.is(Type::kString) && !case_sensitive.IsTrue();
    keyed.emplace_back(folds ? Lower(key.string()) : key, item);
  }
  return keyed;
}

Entries WithKeys(const Value& iterable, const Arguments& arguments) {
  const auto [case_sensitive, attribute] =
      arguments.Bind({{"case_sensitive", false}, {"attribute", Value::None()}});
  return WithKeys(iterable, attribute, case_sensitive);
}

Value WithoutKeys(const Entries& keyed, Type type) {
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return Value::List(std::move(items), type);
}

Value Sorted(Entries keyed, const Value& reverse) {
  std::ranges::stable_sort(keyed, FindRelation(reverse.IsTrue() ? ">" : "<"),
                           &Entries::value_type::first);
  return WithoutKeys(keyed, Type::kList);
}

Value Sort(const Value& iterable, const Arguments& arguments) {
  const auto [reverse, case_sensitive, attribute] =
      arguments.Bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", Value::None()}});
  Entries keyed = WithKeys(iterable, attribute, case_sensitive);
  // Jinja compares lists of keys here, so keys that are equal need not have an order.
  for (auto& entry : keyed) entry.first = Value::List({entry.first});
  return Sorted(std::move(keyed), reverse);
}

Value DictSort(const Value& dict, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] =
      arguments.Bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by.string() != "key" && by.string() != "value") Fail("expected to sort by key or by value");
  const int position = by.string() == "key" ? 0 : 1;
  return Sorted(WithKeys(Value::List(Pairs(dict)), position, case_sensitive), reverse);
}

Value Unique(const Value& iterable, const Arguments& arguments) {
  Entries distinct;
  for (const auto& entry : WithKeys(iterable, arguments)) {
    if (FindEntry(distinct, entry.first) == nullptr) distinct.push_back(entry);
  }
  return WithoutKeys(distinct, Type::kGenerator);
}

template <bool kLargest>
Value Extreme(const Value& iterable, const Arguments& arguments) {
  const Entries keyed = WithKeys(iterable, arguments);
  if (keyed.empty()) return {};
  return std::ranges::min(keyed, FindRelation(kLargest ? ">" : "<"), &Entries::value_type::first)
      .second;
}

Value Sum(const Value& iterable, const Arguments& arguments) {
  auto [attribute, total] = arguments.Bind({{"attribute", Value::None()}, {"start", 0}});
  for (const auto& entry : WithKeys(iterable, attribute, true)) total = Add(total, entry.first);
  return total;
}

Value Join(const Value& iterable, const Arguments& arguments) {
  const auto [separator, attribute] = arguments.Bind({{"d", ""}, {"attribute", Value::None()}});
  StringBuilder joined;
  Value between;
  for (const auto& entry : WithKeys(iterable, attribute, true)) {
    Print(std::exchange(between, separator), joined);
    Print(entry.first, joined);
  }
  return joined.Finish();
}

// `map`, `select` and their kin take anything false, such as none, for an empty sequence.
Value IterateIfTrue(const Value& iterable) {
  return Iterate(iterable.IsTrue() ? iterable : Value());
}

// Calls the filter or test that the first argument names, with the other arguments.
auto BindByName(Builtin (*find)(std::string_view), const Arguments& arguments) {
  Arguments rest = arguments.Skip(1);
  const std::string& name = arguments.positional[0].string();
  const Builtin function = find(name);
  if (function == nullptr) Fail("the filter or test '{}' is not supported", name);
  return [function, rest = std::move(rest)](const Value& item) {
    // map('map', 'map', ...) recurses without passing through the evaluator.
    thread_local int depth = 0;
    const Nesting nesting(depth, 32);
    Budget::Spend(1 + rest.positional.size() + rest.named.size());
    return function(item, rest);
  };
}

Value Map(const Value& iterable, const Arguments& arguments) {
  const Value list = IterateIfTrue(iterable);
  Items mapped;
  if (arguments.positional.empty()) {
    const auto [attribute, fallback] = arguments.Bind({"attribute", {"default", Value::None()}});
    const AttributePath path(attribute);
    for (const Value& item : list.items()) mapped.push_back(path.Of(item, fallback));
  } else {
    const auto filter = BindByName(FindFilter, arguments);
    for (const Value& item : list.items()) mapped.push_back(filter(item));
  }
  return Value::List(std::move(mapped), Type::kGenerator);
}

template <bool kKeepIf, bool kByAttribute>
Value Select(const Value& iterable, const Arguments& arguments) {
  const Arguments of_test = arguments.Skip(kByAttribute ? 1 : 0);
  const AttributePath path(kByAttribute ? arguments.positional[0] : Value::None());
  std::function<Value(const Value&)> test = std::identity();
  if (!of_test.positional.empty()) test = BindByName(FindTest, of_test);
  const Value list = IterateIfTrue(iterable);
  Items kept;
  for (const Value& item : list.items()) {
    if (test(path.Of(item)).IsTrue() == kKeepIf) kept.push_back(item);
  }
  return Value::List(std::move(kept), Type::kGenerator);
}

Value First(const Value& iterable) {
  if (iterable.is(Type::kString)) return GetItem(iterable, 0);
  const Value list = Iterate(iterable);
  return list.items().empty() ? Value() : list.items().front();
}

Value Last(const Value& iterable) {
  if (iterable.is(Type::kString)) return GetItem(iterable, -1);
  const Value list = Iterate(iterable);
  return list.items().empty() ? Value() : list.items().back();
}

Value List(const Value& iterable) {
  return iterable.is(Type::kList) ? iterable : Value::List(Iterate(iterable).items());
}

Value ItemsFilter(const Value& dict) {
  return Value::List(dict.is(Type::kUndefined) ? Items() : Pairs(dict), Type::kGenerator);
}

Value ReverseFilter(const Value& iterable) {
  if (iterable.is(Type::kString)) return Reverse(iterable.string());
  Items items = Iterate(iterable).items();
  std::ranges::reverse(items);
  // Python cannot walk a generator backwards, so Jinja makes a list of it.
  return Value::List(std::move(items),
                     iterable.is(Type::kGenerator) ? Type::kList : Type::kGenerator);
}

constexpr NamedBuiltin kSequenceFilters[] = {
    {"count", WithoutArguments<Length>},
    {"dictsort", DictSort},
    {"first", WithoutArguments<First>},
    {"items", WithoutArguments<ItemsFilter>},
    {"join", Join},
    {"last", WithoutArguments<Last>},
    {"length", WithoutArguments<Length>},
    {"list", WithoutArguments<List>},
    {"map", Map},
    {"max", Extreme<true>},
    {"min", Extreme<false>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"reverse", WithoutArguments<ReverseFilter>},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"sum", Sum},
    {"unique", Unique},
};

}  // namespace

Builtin FindSequenceFilter(std::string_view name) { return FindIn(kSequenceFilters, name); }

}  // namespace conclave::text::jinja
