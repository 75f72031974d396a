#include "grammar/schema/text_rules.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <set>
#include <utility>

#include "base/unicode.h"
#include "grammar/schema/late_checks.h"
#include "grammar/schema/refusal.h"

namespace conclave::grammar {
namespace {

// How many characters at the end of a long string have a rule each. Few tokens are longer.
constexpr int kTailLength = 32;
// Up to this length, more states may be spent on counting characters.
constexpr int64_t kShortLength = 128;
constexpr size_t kStatesForShort = 700;
constexpr size_t kStatesForLong = 320;
// Where characters are counted, the barrier's states multiply. So the count is left to a late check
// once a text has held this much of it.
constexpr int kBarrierStart = 5;

const Characters kAll = Complement({});
const Characters kControls = {{0, 0x1F}};
// NUL would end XGrammar's text, and UTF-8 has no surrogates.
const Characters kNeverBare = {{0, 0}, {0xD800, 0xDFFF}};
const Characters kNeverBareInJson = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {0xD800, 0xDFFF}};

bool Has(const Characters& set, const Characters& part) { return Without(part, set).empty(); }

// What may follow a backslash. Where a character can be written in a shorter way, a set that is not
// complete offers no other.
Alternatives EscapesOf(const Characters& set) {
  constexpr std::string_view kEscaped = "\"\\/\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  std::vector<CharacterRange> letters;
  for (size_t index = 0; index < kEscaped.size(); ++index) {
    const auto character = static_cast<char32_t>(kEscaped[index]);
    const auto letter = static_cast<char32_t>(kLetters[index]);
    const bool is_needless = character == '/' && set != kAll;
    if (Has(set, {{character, character}}) && !is_needless) letters.push_back({letter, letter});
  }
  Alternatives escapes;
  if (!letters.empty()) escapes.push_back({OneOf(Merged(letters))});
  const Symbol hex{.text = "[0-9a-fA-F]"};
  const Symbol u = Literal("u");
  if (set == kAll) {
    const Symbol d{.text = "[dD]"};
    escapes.push_back({u, {.text = "[0-9a-cefA-CEF]"}, hex, hex, hex});
    escapes.push_back({u, d, {.text = "[0-7]"}, hex, hex});
    escapes.push_back(
        {u, d, {.text = "[89abAB]"}, hex, hex, Literal("\\u"), d, {.text = "[c-fC-F]"}, hex, hex});
  } else if (Has(set, kControls)) {
    escapes.push_back({Literal("u00"), {.text = "[01]"}, hex});
  } else if (letters.empty() && Has(kControls, set)) {
    for (const auto& [first, last] : set) {
      for (uint32_t code = first; code <= last; ++code) {
        escapes.push_back({Literal(fmt::format("u{:04x}", code))});
      }
    }
  }
  return escapes;
}

std::map<int, Characters> ByTarget(const Automaton::State& state) {
  std::map<int, Characters> sets;
  for (const auto& [first, last, target] : state.edges) sets[target].push_back({first, last});
  return sets;
}

Automaton AnyRunOf(const Characters& characters) {
  Automaton::State loop{.accepts = true};
  for (const auto& [first, last] : characters) loop.edges.push_back({first, last, 0});
  return {{std::move(loop)}};
}

// Texts that are told from others only by their length and by one set of characters.
struct Run {
  Characters characters;
  int64_t min_length = 0;
  int64_t max_length = kUnbounded;
};

// As for no pattern, or for one such as ^[^<>]+$ or ^.{1,500}$.
std::optional<Run> AsRun(const TextSet& set) {
  const std::vector<Automaton::State>& states = set.texts.states;
  const auto accepting = std::ranges::find_if(states, &Automaton::State::accepts);
  if (!std::all_of(accepting, states.end(), std::mem_fn(&Automaton::State::accepts)) ||
      states.empty() || states[0].edges.empty()) {
    return std::nullopt;
  }
  Run run{ByTarget(states[0]).begin()->second, std::max(set.min_length, accepting - states.begin()),
          set.max_length};
  const int last = static_cast<int>(states.size()) - 1;
  for (int index = 0; index <= last; ++index) {
    const std::map<int, Characters> onwards = {{std::min(index + 1, last), run.characters}};
    if (index == last && states[index].edges.empty()) {
      run.max_length = std::min<int64_t>(run.max_length, last);
    } else if (ByTarget(states[index]) != onwards) {
      return std::nullopt;
    }
  }
  return run;
}

// When a text must not be or hold some words, many states fall back to the same one on nearly any
// character. For each such target, this gives the characters that lead there from all of them.
std::map<int, Characters> FindFallbacks(const Automaton& texts) {
  std::map<int, std::vector<Characters>> wide;
  for (const Automaton::State& state : texts.states) {
    for (const auto& [target, set] : ByTarget(state)) {
      if (set.back().last == kLastCharacter) wide[target].push_back(set);
    }
  }
  std::map<int, Characters> fallbacks;
  for (const auto& [target, sets] : wide) {
    if (sets.size() < 3) continue;
    Characters& common = fallbacks[target] = kAll;
    for (const Characters& set : sets) common = Without(common, Complement(set));
  }
  return fallbacks;
}

// The states that no loop leads to, each before its targets.
std::vector<int> StatesBeforeLoops(const Automaton& texts) {
  std::vector<int> sources(texts.states.size());
  for (const Automaton::State& state : texts.states) {
    for (const Automaton::Edge& edge : state.edges) ++sources[edge.target];
  }
  std::vector<int> order(sources[0] == 0 ? 1 : 0);
  for (size_t next = 0; next < order.size(); ++next) {
    for (const Automaton::Edge& edge : texts.states[order[next]].edges) {
      if (--sources[edge.target] == 0) order.push_back(edge.target);
    }
  }
  return order;
}

// Some states, which lead to no others and are in rising order, whatever their indices.
std::vector<int> Flattened(const Automaton& texts, const std::vector<int>& indices) {
  std::vector<int> numbers;
  for (const int index : indices) {
    numbers.push_back(texts.states[index].accepts ? -1 : -2);
    for (const auto& [first, last, target] : texts.states[index].edges) {
      const auto place =
          static_cast<int>(std::ranges::lower_bound(indices, target) - indices.begin());
      numbers.insert(numbers.end(), {static_cast<int>(first), static_cast<int>(last), place});
    }
  }
  return numbers;
}

std::string_view StartOf(std::string_view barrier) {
  size_t size = 0;
  for (int count = 0; count < kBarrierStart && size < barrier.size(); ++count) {
    NextCharacter(barrier, size);
  }
  return barrier.substr(0, size);
}

// The texts that have a length in the range, and those that hold `mark` before they pass it.
Automaton CountedUntil(std::string_view mark, int64_t min, int64_t max) {
  const Automaton marked = TextsContaining(mark);
  return Explore({0, 0}, [&](const StateKey& key, const StateIndex& target) {
    const int length = key[1];
    if (marked.states[key[0]].accepts) {
      return Automaton::State{true, {{0, kLastCharacter, target({key[0], 0})}}};
    }
    Automaton::State state{length >= min};
    if (length == max) return state;
    const int longer = length + (max < kUnbounded || length < min ? 1 : 0);
    for (const auto& [first, last, next] : marked.states[key[0]].edges) {
      state.edges.push_back({first, last, target({next, longer})});
    }
    return state;
  });
}

}  // namespace

TextSet Simplified(const TextSet& set) {
  const std::optional<Run> run = AsRun(set);
  return run ? TextSet{AnyRunOf(run->characters), run->min_length, run->max_length} : set;
}

Symbol TextRules::Quoted(const TextSet& set) { return String(set, {true, "\""}); }

Symbol TextRules::Bare(const TextSet& set, const std::string& end) {
  return String(set, {false, end});
}

Symbol TextRules::Exactly(const Automaton& texts, const std::string& end) {
  return Chain(texts, {false, end});
}

Symbol TextRules::String(const TextSet& texts_and_lengths, const Spelling& spelling) {
  const TextSet set = Simplified(texts_and_lengths);
  const int64_t min = set.min_length;
  const int64_t max = set.max_length;
  if (min > max) return rules_.Add({});
  const auto opened = [&](const Symbol& rest) {
    return spelling.escapes ? rules_.Add({{Literal("\""), rest}}) : rest;
  };
  const int64_t counted = max < kUnbounded ? max : min;
  const std::optional<Run> run = AsRun(set);
  if (run && counted > kTailLength && spelling.escapes && barrier_.empty()) {
    return opened(LongJsonString(run->characters, min, max));
  }
  std::optional<Counted> texts =
      Count(set.texts, min, max, counted <= kShortLength ? kStatesForShort : kStatesForLong);
  const bool is_exact = texts && texts->is_exact;
  if (!texts) texts = Count(set.texts, min, kUnbounded, kStatesForShort);
  if (!texts) RefuseSchema("a `minLength` of {} is too long to be enforced here", min);
  Symbol string = opened(Chain(texts->texts, spelling));
  if (is_exact || (texts->is_exact && max == kUnbounded)) return string;
  return rules_.Checked(string, spelling.escapes ? JsonLengthCheck(min, max)
                                                 : BareLengthCheck(min, max, spelling.end));
}

std::optional<TextRules::Counted> TextRules::Count(const Automaton& texts, int64_t min, int64_t max,
                                                   size_t max_states) const {
  const auto avoiding = [&](std::string_view part) {
    return part.empty() ? texts : Without(texts, TextsContaining(part));
  };
  const std::string_view mark =
      max < kUnbounded || min > kTailLength ? StartOf(barrier_) : barrier_;
  const Automaton unmarked = avoiding(mark);
  std::optional<Automaton> exact = WithLength(unmarked, min, max, max_states);
  if (!exact) return std::nullopt;
  const Automaton allowed = avoiding(barrier_);
  if (Without(allowed, unmarked).empty()) return Counted{*std::move(exact), true};
  return Counted{Intersection(allowed, CountedUntil(mark, min, max)), false};
}

Alternatives TextRules::Step(const Characters& characters, bool escapes, const Symbol& next) {
  Alternatives steps;
  const Characters bare = Without(characters, escapes ? kNeverBareInJson : kNeverBare);
  if (!bare.empty()) steps.push_back({OneOf(bare), next});
  if (Alternatives escaped = escapes ? EscapesOf(characters) : Alternatives(); !escaped.empty()) {
    steps.push_back({Literal("\\"), rules_.Add(std::move(escaped)), next});
  }
  return steps;
}

// Chains that end alike share rules. So strings of many lengths cost no more than the longest.
Symbol TextRules::Chain(const Automaton& texts, const Spelling& spelling) {
  if (texts.empty()) return rules_.Add({});
  const std::vector<int> before_loops = StatesBeforeLoops(texts);
  const std::set<int> early(before_loops.begin(), before_loops.end());
  std::vector<int> late;
  for (int index = 0; index < std::ssize(texts.states); ++index) {
    if (!early.contains(index)) late.push_back(index);
  }

  Links links{FindFallbacks(texts), std::vector<Symbol>(texts.states.size())};
  const auto [known, is_new] =
      loops_.try_emplace({Flattened(texts, late), spelling.escapes, spelling.end}, late.size());
  for (size_t place = 0; place < late.size(); ++place) {
    if (is_new) known->second[place] = rules_.Declare();
    links.states[late[place]] = known->second[place];
  }
  for (const int index : is_new ? late : std::vector<int>()) {
    rules_.Define(links.states[index], WaysOn(texts, index, links, spelling));
  }
  for (const int index : std::views::reverse(before_loops)) {
    links.states[index] = rules_.Add(WaysOn(texts, index, links, spelling));
  }
  if (spelling.escapes) {
    for (const Symbol& state : links.states) rules_.Expect(state, after_json_);
  }
  return links.states[0];
}

Alternatives TextRules::WaysOn(const Automaton& texts, int index, const Links& links,
                               const Spelling& spelling) {
  Alternatives alternatives;
  if (texts.states[index].accepts) alternatives.push_back({Literal(spelling.end)});
  for (const auto& [target, set] : ByTarget(texts.states[index])) {
    const auto step = [&, next = links.states[target]](const Characters& characters) {
      return Step(characters, spelling.escapes, next);
    };
    // A loop stays in its own rule, where XGrammar has a fast path for it.
    const auto common = links.fallbacks.find(target);
    if (target == index || common == links.fallbacks.end() || !Has(set, common->second)) {
      std::ranges::move(step(set), std::back_inserter(alternatives));
      continue;
    }
    alternatives.push_back({rules_.Add(step(common->second))});
    alternatives.push_back({rules_.Add(step(Without(set, common->second)))});
  }
  return alternatives;
}

// A counted repeat takes all but the last characters. Since a tail of known length always follows
// it, XGrammar can judge most tokens without knowing the count.
Symbol TextRules::LongJsonString(const Characters& characters, int64_t min_length,
                                 int64_t max_length) {
  Alternatives alternatives;
  Symbol tail = rules_.Add({{Literal("\"")}});
  for (int length = 0; length < kTailLength; ++length) {
    if (length >= min_length) alternatives.push_back({tail});
    tail = rules_.Add(Step(characters, /*escapes=*/true, tail));
    rules_.Expect(tail, after_json_);
  }
  if (min_length <= kTailLength) alternatives.push_back({tail});
  const int64_t fewest = std::max<int64_t>(min_length - kTailLength, 1);
  const std::string counts = fmt::format("{{{},{}}}", fewest, max_length - kTailLength);
  alternatives.push_back({{CountedCharacter(characters).rule, counts}, tail});
  return rules_.Add(std::move(alternatives));
}

Symbol TextRules::CountedCharacter(const Characters& characters) {
  const auto [known, is_new] = counted_characters_.try_emplace(characters);
  Symbol& rule = known->second;
  if (!is_new) return rule;
  // It names no rule, since XGrammar does not count a match that ends inside another.
  Alternatives spellings = EscapesOf(characters);
  for (Sequence& escape : spellings) escape.insert(escape.begin(), Literal("\\"));
  const Characters bare = Without(characters, kNeverBareInJson);
  if (!bare.empty()) spellings.push_back({OneOf(bare)});
  rule = rules_.Declare();
  rules_.Define(rule, std::move(spellings));
  // With the quote, a token that is longer than the tail is not offered, and so needs no judging.
  Sequence following(kTailLength, rule);
  following.push_back(Literal("\""));
  rules_.ExpectAfterCounted(rule, std::move(following));
  return rule;
}

}  // namespace conclave::grammar
