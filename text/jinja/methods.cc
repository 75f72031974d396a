// The methods of strings, dicts and lists.
#include <utf8proc.h>

#include <algorithm>

#include "base/unicode.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

template <Sides kSides>
Value StripMethod(const Value& text, const Arguments& arguments) {
  const auto [characters] = arguments.Bind({{"chars", Value::None()}});
  return Strip(text.string(), characters, kSides);
}

template <auto kSplit>
Value SplitMethod(const Value& text, const Arguments& arguments) {
  const auto [separator, limit] = arguments.Bind({{"sep", Value::None()}, {"maxsplit", -1}});
  return Value::List(kSplit(text.string(), separator, limit.clamped_integer()));
}

Value SplitLinesMethod(const Value& text, const Arguments& arguments) {
  const auto [keep_ends] = arguments.Bind({{"keepends", false}});
  return Value::List(SplitLines(text.string(), keep_ends.IsTrue()));
}

template <Sides kSide>
Value Partition(const Value& text, const Arguments& arguments) {
  const auto [separator] = arguments.Bind({"sep"});
  const bool from_start = kSide == Sides::kStart;
  Items parts = (from_start ? Split : SplitFromEnd)(text.string(), separator.string(), 1);
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, separator);
  } else {
    parts.insert(from_start ? parts.end() : parts.begin(), 2, "");
  }
  return Value::List(std::move(parts), Type::kTuple);
}

// The arguments (what, start, end) of a search, and the part of the text that it covers.
struct Search {
  Search(const Value& text, const Arguments& arguments) {
    const auto bound = arguments.Bind({"sub", {"start", Value::None()}, {"end", Value::None()}});
    wanted = bound[0];
    const bool whole = bound[1].is(Type::kNone) && bound[2].is(Type::kNone);
    within = whole ? text : GetSlice(text, bound[1], bound[2], Value::None());
    if (!bound[1].is(Type::kNone)) skipped = Length(GetSlice(text, 0, bound[1], Value::None()));
  }

  Value wanted;
  Value within;
  size_t skipped = 0;
};

bool HasAffix(std::string_view text, std::string_view affix, Sides side) {
  Budget::SpendOnCopy(affix.size() + 256);
  return side == Sides::kStart ? text.starts_with(affix) : text.ends_with(affix);
}

template <Sides kSide>
Value HasAffixMethod(const Value& text, const Arguments& arguments) {
  const Search search(text, arguments);
  const auto matches = [&](const Value& affix) {
    return HasAffix(search.within.string(), affix.string(), kSide);
  };
  return search.wanted.is(Type::kTuple) ? std::ranges::any_of(search.wanted.items(), matches)
                                        : matches(search.wanted);
}

template <Sides kSide>
Value RemoveAffix(const Value& text, const Arguments& arguments) {
  const auto [affix] = arguments.Bind({"affix"});
  if (!HasAffix(text.string(), affix.string(), kSide)) return text;
  const size_t size = affix.string().size();
  return text.string().substr(kSide == Sides::kStart ? size : 0, text.string().size() - size);
}

template <Sides kSide, bool kRequired>
Value FindText(const Value& text, const Arguments& arguments) {
  const Search search(text, arguments);
  const std::string_view within = search.within.string();
  const std::string_view wanted = search.wanted.string();
  const size_t offset = kSide == Sides::kStart ? Find(within, wanted) : FindLast(within, wanted);
  if (offset != kAbsent) return search.skipped + CountCharacters(within.substr(0, offset));
  if (kRequired) Fail("the substring is not there");
  return -1;
}

Value CountText(const Value& text, const Arguments& arguments) {
  const Search search(text, arguments);
  if (search.wanted.string().empty()) return Length(search.within) + 1;
  return Split(search.within.string(), search.wanted, -1).size() - 1;
}

Value ReplaceMethod(const Value& text, const Arguments& arguments) {
  const auto [old, replacement, limit] = arguments.Bind({"old", "new", {"count", -1}});
  return Replace(text.string(), old.string(), replacement.string(), limit.clamped_integer());
}

Value JoinMethod(const Value& separator, const Arguments& arguments) {
  const Value parts = Iterate(arguments.Bind({"iterable"})[0]);
  StringBuilder joined;
  std::string_view between;
  for (const Value& part : parts.items()) {
    joined << std::exchange(between, separator.string()) << part.string();
  }
  return joined.Finish();
}

Value FormatMethod(const Value& format, const Arguments& arguments) {
  return FormatWithBraces(format.string(), arguments);
}

Value LowerMethod(const Value& text) { return Lower(text.string()); }
Value UpperMethod(const Value& text) { return Upper(text.string()); }

Value CapitalizeMethod(const Value& text) {
  return Capitalize(text.string(), [](char32_t) { return false; });
}

Value TitleMethod(const Value& text) {
  return Capitalize(text.string(), [](char32_t character) { return !IsCased(character); });
}

std::string_view Category(char32_t character) {
  return utf8proc_category_string(static_cast<utf8proc_int32_t>(character));
}

bool IsLetter(char32_t character) { return Category(character)[0] == 'L'; }
bool IsDigit(char32_t character) { return Category(character) == "Nd"; }
bool IsAlphanumeric(char32_t character) {
  return IsLetter(character) || Category(character)[0] == 'N';
}

template <auto kPredicate>
Value ConsistsOf(const Value& text) {
  Budget::SpendOnScan(text.string().size());
  return !text.string().empty() && TrimStart(text.string(), kPredicate).empty();
}

template <auto kCase, auto kOtherCase>
Value HasCase(const Value& text) {
  return kCase(text.string()) == text.string() && kOtherCase(text.string()) != text.string();
}

constexpr NamedBuiltin kStringMethods[] = {
    {"capitalize", WithoutArguments<CapitalizeMethod>},
    {"count", CountText},
    {"endswith", HasAffixMethod<Sides::kEnd>},
    {"find", FindText<Sides::kStart, false>},
    {"format", FormatMethod},
    {"index", FindText<Sides::kStart, true>},
    {"isalnum", WithoutArguments<ConsistsOf<IsAlphanumeric>>},
    {"isalpha", WithoutArguments<ConsistsOf<IsLetter>>},
    {"isdigit", WithoutArguments<ConsistsOf<IsDigit>>},
    {"islower", WithoutArguments<HasCase<Lower, Upper>>},
    {"isspace", WithoutArguments<ConsistsOf<IsSpace>>},
    {"isupper", WithoutArguments<HasCase<Upper, Lower>>},
    {"join", JoinMethod},
    {"lower", WithoutArguments<LowerMethod>},
    {"lstrip", StripMethod<Sides::kStart>},
    {"partition", Partition<Sides::kStart>},
    {"removeprefix", RemoveAffix<Sides::kStart>},
    {"removesuffix", RemoveAffix<Sides::kEnd>},
    {"replace", ReplaceMethod},
    {"rfind", FindText<Sides::kEnd, false>},
    {"rindex", FindText<Sides::kEnd, true>},
    {"rpartition", Partition<Sides::kEnd>},
    {"rsplit", SplitMethod<SplitFromEnd>},
    {"rstrip", StripMethod<Sides::kEnd>},
    {"split", SplitMethod<Split>},
    {"splitlines", SplitLinesMethod},
    {"startswith", HasAffixMethod<Sides::kStart>},
    {"strip", StripMethod<Sides::kBoth>},
    {"title", WithoutArguments<TitleMethod>},
    {"upper", WithoutArguments<UpperMethod>},
};

Value Copy(const Value& immutable) { return immutable; }

Value Get(const Value& dict, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind({"key", {"default", Value::None()}});
  const Value* value = FindEntry(dict.entries(), key);
  return value != nullptr ? *value : fallback;
}

Value ItemsView(const Value& dict) { return Value::List(Pairs(dict), Type::kView); }
Value KeysView(const Value& dict) { return Value::List(Iterate(dict).items(), Type::kView); }

Value ValuesView(const Value& dict) {
  Items values;
  for (const auto& entry : dict.entries()) values.push_back(entry.second);
  return Value::List(std::move(values), Type::kView);
}

constexpr NamedBuiltin kDictMethods[] = {
    {"copy", WithoutArguments<Copy>},         {"get", Get},
    {"items", WithoutArguments<ItemsView>},   {"keys", WithoutArguments<KeysView>},
    {"values", WithoutArguments<ValuesView>},
};

Value CountItem(const Value& list, const Arguments& arguments) {
  const Value wanted = arguments.Bind({"value"})[0];
  return Integer{
      std::ranges::count_if(list.items(), [&](const Value& item) { return Equal(item, wanted); })};
}

Value IndexOfItem(const Value& list, const Arguments& arguments) {
  const auto [wanted] = arguments.Bind({"value"});
  for (size_t index = 0; index < list.items().size(); ++index) {
    if (Equal(list.items()[index], wanted)) return index;
  }
  Fail("the value is not in the list");
}

constexpr NamedBuiltin kListMethods[] = {
    {"copy", WithoutArguments<Copy>}, {"count", CountItem}, {"index", IndexOfItem}};

}  // namespace

Builtin FindMethod(Type type, std::string_view name) {
  if (type == Type::kString) return FindIn(kStringMethods, name);
  if (type == Type::kDict) return FindIn(kDictMethods, name);
  return type == Type::kList || type == Type::kTuple ? FindIn(kListMethods, name) : nullptr;
}

}  // namespace conclave::text::jinja
