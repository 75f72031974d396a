#include "grammar/schema/json_rules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include <absl/strings/ascii.h>

#include "grammar/schema/contents.h"
#include "grammar/schema/late_checks.h"
#include "grammar/schema/numerals.h"
#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"
#include "text/parsers/gemma_values.h"

namespace conclave::grammar {
namespace {

// Each subset of these needs a rule.
constexpr size_t kMaxItemsInAnyOrder = 8;
constexpr size_t kMaxKindsOfNames = 64;
constexpr int64_t kMaxBareNameLength = 64;
constexpr size_t kMaxBareNameStates = 10'000;

// Names that match the same patterns.
struct KindOfNames {
  Automaton names;
  std::vector<std::string> patterns;
};

std::vector<KindOfNames> SplitByPatterns(const Automaton& names, const Shape& object,
                                         SchemaDocument& document) {
  std::vector<KindOfNames> kinds = {{names}};
  for (const std::string& pattern : NamePatternsIn(object)) {
    for (size_t index = kinds.size(); index-- > 0;) {
      KindOfNames matching = kinds[index];
      matching.names = Intersection(matching.names, document.Matching(pattern));
      matching.patterns.push_back(pattern);
      kinds[index].names = Without(kinds[index].names, document.Matching(pattern));
      kinds.push_back(std::move(matching));
    }
    std::erase_if(kinds, [](const KindOfNames& kind) { return kind.names.empty(); });
    if (kinds.size() > kMaxKindsOfNames) RefuseSchema("too many `patternProperties` overlap");
  }
  return kinds;
}

Sequence Separated(int64_t count, const ListSyntax& syntax, Sequence rest) {
  if (count > 0) rest.insert(rest.begin(), syntax.separator);
  return rest;
}

}  // namespace

JsonRules::JsonRules(const OrderedJson& root, bool strict, const ValueStyle& style, Rules& rules,
                     TextRules& text)
    : strict_(strict),
      is_gemma_(style.is_gemma),
      document_(root),
      rules_(rules),
      spaces_(rules.Add({{{.text = fmt::format(R"([ \n\r\t]{{0,{}}})", style.max_spaces)}}})),
      text_(text) {}

Shapes JsonRules::ShapesOf(const Goal& goal) {
  auto [shapes, passed_over] = solver_.Solve(goal);
  // Otherwise an optional member would never be written, and no one would be told.
  if (shapes.empty() && passed_over != nullptr &&
      std::ranges::all_of(goal, &Goal::value_type::holds)) {
    RefuseSchema("no value can be found for a `oneOf`, `not` or `if` that has `{}` in it",
                 passed_over);
  }
  if (std::ranges::any_of(shapes, [](const Shape& each) { return each.hinted && !each.named; })) {
    std::erase_if(shapes, [](const Shape& each) { return !each.hinted && !each.named; });
  }
  return shapes;
}

Shapes JsonRules::ArgumentsOf(const OrderedJson& schema) {
  static const OrderedJson object = {{"type", "object"}};
  Shapes shapes = ShapesOf({{&object}, {&schema}});
  for (Shape& shape : shapes) shape.is_arguments = true;
  return shapes;
}

TextSet JsonRules::TextsOf(const Shape& string) {
  Automaton texts = AnyText();
  for (const auto& [pattern, holds] : string.patterns) {
    texts = holds ? Intersection(texts, *pattern) : Without(texts, *pattern);
  }
  std::vector<std::string> excluded;
  for (const OrderedJson* value : string.excluded) excluded.push_back(*value);
  return Simplified({Without(texts, OneOfTexts(excluded)), string.min_size, string.max_size});
}

Symbol JsonRules::Value(const Goal& goal) {
  const auto [known, is_new] = values_.try_emplace(solver_.Canonical(goal));
  if (!is_new) return known->second;
  known->second = rules_.Declare();
  Alternatives alternatives;
  for (const Shape& shape : ShapesOf(goal)) alternatives.push_back({Value(shape)});
  rules_.Define(known->second, std::move(alternatives));
  return known->second;
}

Symbol JsonRules::Value(const Shape& shape) {
  if (shape.values) return Listed(shape);
  if (shape.type == JsonType::kString) return String(TextsOf(shape));
  if (shape.type == JsonType::kNumber) return Number(shape);
  return shape.type == JsonType::kObject ? Object(shape) : Array(shape);
}

Symbol JsonRules::BareNames(const Automaton& names, const TextSet& lengths,
                            const std::string& end) {
  const std::optional<Automaton> bounded = WithLength(
      Intersection(names, TextsMatching(R"(^[\w.$@:/\u00a1-\U0010ffff-]+$)")), lengths.min_length,
      std::min(lengths.max_length, kMaxBareNameLength), kMaxBareNameStates);
  if (!bounded) RefuseSchema("its `patternProperties` or `propertyNames` are too complex");
  return text_.Exactly(*bounded, end);
}

Symbol JsonRules::String(const TextSet& set) {
  if (!is_gemma_) return text_.Quoted(set);
  return rules_.Add({{Literal(text_.barrier()), text_.Bare(set, text_.barrier())}});
}

Symbol JsonRules::Key(const std::string& name) {
  return is_gemma_ && text::CanBeBareKey(name) ? Literal(name) : Spelt(name);
}

Symbol JsonRules::Spelt(const OrderedJson& scalar) {
  if (is_gemma_ && scalar.is_string()) {
    const auto& string = scalar.get_ref<const std::string&>();
    if (string.find(text_.barrier()) != std::string::npos) return rules_.Add({});
    return Literal(text_.barrier() + string + text_.barrier());
  }
  std::string text = scalar.dump();
  if (scalar.is_number() && text.ends_with(".0")) text.resize(text.size() - 2);
  // The barrier is a closing tag, and its slash may be escaped.
  for (size_t at = 0;
       !text_.barrier().empty() && (at = text.find(text_.barrier())) != std::string::npos;) {
    text.insert(at + 1, "\\");
  }
  return Literal(text);
}

Symbol JsonRules::Listed(const Shape& shape) {
  // Among 1.0 and 1.5, a model that has written "1." must be able to mean the first.
  const bool has_fraction = std::ranges::any_of(*shape.values, [](const OrderedJson* value) {
    return value->is_number() && NumberOf(*value) != std::floor(NumberOf(*value));
  });
  Alternatives alternatives;
  for (const OrderedJson* value : *shape.values) {
    alternatives.push_back({Spelt(*value)});
    if (!has_fraction) continue;
    const OrderedJson with_point = value->get<double>();
    if (NumberOf(with_point) == NumberOf(*value))
      alternatives.push_back({Literal(with_point.dump())});
  }
  return rules_.Add(std::move(alternatives));
}

Symbol JsonRules::Number(const Shape& number) {
  for (const auto& [shape, rule] : numbers_) {
    if (shape == number) return rule;
  }
  Alternatives alternatives;
  for (const Automaton& numerals : NumeralsOf(number, strict_)) {
    alternatives.push_back({text_.Exactly(numerals)});
  }
  Symbol rule = rules_.Add(std::move(alternatives));
  if (!number.divisors.empty()) rule = rules_.Checked(rule, kDigitsCheck);
  return numbers_.emplace_back(number, rule).second;
}

ListSyntax JsonRules::JsonList(std::string_view end) {
  return {rules_.Add({{Literal(","), spaces_}}), Literal(end)};
}

Symbol JsonRules::Object(const Shape& object) {
  const auto member = [&](const Symbol& name, const Goal& value) {
    return rules_.Add({{name, spaces_, Literal(":"), spaces_, Value(value), spaces_}});
  };
  const ObjectSyntax syntax = {
      JsonList("}"),
      [&](const std::string& name, const Goal& value) { return member(Key(name), value); },
      [&](const TextSet& names, const Goal& value) {
        if (!is_gemma_) return member(text_.Quoted(names), value);
        return member(BareNames(Without(names.texts, TextsContaining(":")), names, ""), value);
      }};
  const Symbol rule = rules_.Add({{Literal("{"), spaces_, Members(object, syntax)}});
  return NeedsSeveralOtherNames(object) ? rules_.Checked(rule, MembersCheck(object.min_size))
                                        : rule;
}

Symbol JsonRules::Members(const Shape& object, const ObjectSyntax& syntax) {
  std::vector<Entry> entries;
  std::vector<std::string> names = NamesIn(object);
  // Gemma's template sorts the properties of tools and of calls, so the model writes them so.
  if (is_gemma_) {
    std::ranges::stable_sort(names, {},
                             [](const std::string& name) { return absl::AsciiStrToLower(name); });
  }
  for (const std::string& name : names) {
    Goal naming = GoalOfNames(object);
    if (!naming.empty()) naming.push_back({&document_.SchemaOfValue(name)});
    const Symbol rule = solver_.Solve(naming).shapes.empty()
                            ? rules_.Add({})
                            : syntax.member(name, GoalOfMember(object, name, document_));
    entries.push_back({rule, object.Requires(name)});
  }
  return InOrder(entries, object, syntax.list, OtherMember(object, syntax));
}

std::vector<TextSet> JsonRules::OtherNames(const Shape& object) {
  std::vector<std::string> taken = NamesIn(object);
  for (const auto& [name, goal] : object.members) taken.push_back(name);
  std::vector<TextSet> sets;
  for (const Shape& shape : ShapesOf(GoalOfNames(object))) {
    if (shape.type != JsonType::kString) continue;
    TextSet& set = sets.emplace_back(TextsOf(shape));
    if (shape.values) {
      std::vector<std::string> listed;
      for (const OrderedJson* value : *shape.values) listed.push_back(*value);
      set.texts = OneOfTexts(listed);
    }
    set.texts = Without(set.texts, OneOfTexts(taken));
  }
  return sets;
}

Alternatives JsonRules::OtherMember(const Shape& object, const ObjectSyntax& syntax) {
  Alternatives others;
  const bool takes_any = TakesOtherNames(object);
  if (!takes_any && NamePatternsIn(object).empty()) return others;
  for (const TextSet& set : OtherNames(object)) {
    for (const auto& [names, patterns] : SplitByPatterns(set.texts, object, document_)) {
      const Goal value = GoalOfOtherMember(object, patterns);
      if ((patterns.empty() && !takes_any) || ShapesOf(value).empty()) continue;
      others.push_back({syntax.other_member({names, set.min_length, set.max_length}, value)});
    }
  }
  return others;
}

Symbol JsonRules::Array(const Shape& array) {
  const ListSyntax syntax = JsonList("]");
  const auto opened = [&](const Symbol& items) {
    return rules_.Add({{Literal("["), spaces_, items}});
  };
  if (!array.unique || array.max_size <= 1) return opened(Items(array, syntax));
  const std::optional<std::vector<Symbol>> listed = ListedItems(array);
  if (!listed && strict_)
    RefuseSchema("`uniqueItems` can be enforced only on items from an `enum`");
  if (listed && listed->size() <= kMaxItemsInAnyOrder) {
    return opened(InAnyOrder(*listed, array, syntax));
  }
  Shape fewer = array;
  if (listed) fewer.max_size = std::min(array.max_size, std::ssize(*listed));
  if (!fewer.Settle()) return rules_.Add({});
  return rules_.Checked(opened(Items(fewer, syntax)), kUniqueItemsCheck);
}

Symbol JsonRules::Items(const Shape& array, const ListSyntax& syntax) {
  const auto item = [&](int64_t index) {
    return rules_.Add({Separated(index, syntax, {Value(GoalOfItem(array, index)), spaces_})});
  };
  // The first item stands apart in any case, since no comma comes before it.
  const int64_t distinct = std::clamp<int64_t>(CountDistinctItems(array), 1, kUnbounded);
  const int64_t head = std::min(distinct, array.max_size);
  Symbol rest = rules_.Add({{syntax.end}});
  if (array.max_size > head && TakesOtherItems(array)) {
    const int64_t most = array.max_size == kUnbounded ? kUnbounded : array.max_size - head;
    const int64_t fewest = std::max<int64_t>(array.min_size - head, 0);
    rest = rules_.Add({{rules_.Repeat(item(head), fewest, most), syntax.end}});
  }
  for (int64_t index = head; index-- > 0;) {
    Alternatives alternatives = {{item(index), rest}};
    if (index >= array.min_size) alternatives.push_back({syntax.end});
    rest = rules_.Add(std::move(alternatives));
  }
  return rest;
}

std::optional<std::vector<Symbol>> JsonRules::ListedItems(const Shape& array) {
  if (CountDistinctItems(array) > 0) return std::nullopt;
  std::vector<Symbol> items;
  std::set<OrderedJson> seen;
  for (const Shape& shape : ShapesOf(GoalOfItem(array, 0))) {
    if (!shape.values) return std::nullopt;
    for (const OrderedJson* value : *shape.values) {
      if (seen.insert(*value).second) items.push_back(rules_.Add({{Spelt(*value), spaces_}}));
    }
  }
  return items;
}

Symbol JsonRules::InOrder(const std::vector<Entry>& entries, const Shape& sizes,
                          const ListSyntax& syntax, const Alternatives& others) {
  const int64_t size = std::ssize(entries);
  const bool is_capped = sizes.max_size < (others.empty() ? size : kUnbounded);
  // Counts past this one are not told apart.
  const int64_t top =
      std::min(size, is_capped ? sizes.max_size : std::max<int64_t>(sizes.min_size, 1));
  // What follows the entries that are done, for each count of those that were written.
  std::vector<Symbol> rests;
  for (int64_t count = 0; count <= top; ++count)
    rests.push_back(Rest(count, sizes, syntax, others));
  for (int64_t index = size; index-- > 0;) {
    for (int64_t count = 0; count <= std::min(index, top); ++count) {
      Alternatives alternatives;
      if (count < sizes.max_size) {
        const Symbol rest = rests[std::min(count + 1, top)];
        alternatives.push_back(Separated(count, syntax, {entries[index].rule, rest}));
      }
      if (!entries[index].required) alternatives.push_back({rests[count]});
      rests[count] = rules_.Add(std::move(alternatives));
    }
  }
  return rests[0];
}

// Other members may repeat a name. Where the listed ones suffice, they together count as one.
Symbol JsonRules::Rest(int64_t count, const Shape& sizes, const ListSyntax& syntax,
                       const Alternatives& others) {
  Alternatives alternatives;
  if (count >= sizes.min_size) alternatives.push_back({syntax.end});
  const int64_t fewest = std::max<int64_t>(sizes.min_size - count - 1, 0);
  if (!others.empty() && (fewest == 0 || NeedsSeveralOtherNames(sizes)) && count < sizes.max_size) {
    const Symbol other = rules_.Add(others);
    const int64_t most = sizes.max_size == kUnbounded ? kUnbounded : sizes.max_size - count - 1;
    const Symbol more = rules_.Repeat(rules_.Add({{syntax.separator, other}}), fewest, most);
    alternatives.push_back(Separated(count, syntax, {other, more, syntax.end}));
  }
  return rules_.Add(std::move(alternatives));
}

Symbol JsonRules::InAnyOrder(const std::vector<Symbol>& items, const Shape& sizes,
                             const ListSyntax& syntax) {
  // By the set of items that were written.
  std::vector<Symbol> rests(size_t{1} << items.size());
  for (size_t written = rests.size(); written-- > 0;) {
    const int count = std::popcount(written);
    Alternatives alternatives;
    if (count >= sizes.min_size) alternatives.push_back({syntax.end});
    for (size_t index = 0; index < items.size() && count < sizes.max_size; ++index) {
      const size_t more = written | size_t{1} << index;
      if (more == written) continue;
      alternatives.push_back(Separated(count, syntax, {items[index], rests[more]}));
    }
    rests[written] = rules_.Add(std::move(alternatives));
  }
  return rests[0];
}

}  // namespace conclave::grammar
