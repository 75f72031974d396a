#include "grammar/schema/text_rules.h"

#include <algorithm>
#include <utility>

#include "grammar/late_checks.h"
#include "grammar/schema/refusal.h"
#include "text/unicode.h"

namespace conclave {
namespace {

// How many characters at the end of a long string have a rule each. Few tokens are longer.
constexpr int kTailLength = 32;
// Up to this length, more states may be spent on counting characters.
constexpr int64_t kShortLength = 128;
constexpr size_t kStatesForShort = 700;
constexpr size_t kStatesForLong = 320;
// Where characters are counted, the barrier's states multiply, so only its start is looked for.
constexpr int kBarrierStart = 5;

const Characters kAll = Complement({});
const Characters kControls = {{0, 0x1F}};
// NUL would end XGrammar's text, and UTF-8 has no surrogates.
const Characters kNeverBare = {{0, 0}, {0xD800, 0xDFFF}};
const Characters kNeverBareInJson = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {0xD800, 0xDFFF}};

bool Has(const Characters& set, const Characters& part) { return Without(part, set).empty(); }

bool IsEverything(const Automaton& texts) { return Without(AnyText(), texts).empty(); }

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

std::vector<int> Flattened(const Automaton& texts) {
  std::vector<int> numbers;
  for (const Automaton::State& state : texts.states) {
    numbers.push_back(state.accepts ? -1 : -2);
    for (const auto& [first, last, target] : state.edges) {
      numbers.insert(numbers.end(), {static_cast<int>(first), static_cast<int>(last), target});
    }
  }
  return numbers;
}

Automaton Avoiding(const Automaton& texts, std::string_view barrier) {
  return barrier.empty() ? texts : Without(texts, TextsContaining(barrier));
}

std::string_view StartOf(std::string_view barrier) {
  size_t size = 0;
  for (int count = 0; count < kBarrierStart && size < barrier.size(); ++count) {
    NextCharacter(barrier, size);
  }
  return barrier.substr(0, size);
}

}  // namespace

Symbol TextRules::Quoted(const TextSet& set) { return String(set, {true, "\""}); }

Symbol TextRules::Bare(const TextSet& set, const std::string& end) {
  return String(set, {false, end});
}

Symbol TextRules::Exactly(const Automaton& texts, const std::string& end) {
  return Chain(texts, {false, end});
}

Symbol TextRules::String(const TextSet& set, const Spelling& spelling) {
  const auto& [texts, min, max] = set;
  const auto opened = [&](const Symbol& rest) {
    return spelling.escapes ? rules_.Add({{Literal("\""), rest}}) : rest;
  };
  const int64_t counted = max < kUnbounded ? max : min;
  if (counted > kTailLength && spelling.escapes && barrier_.empty() && IsEverything(texts)) {
    return opened(LongJsonString(min, max));
  }
  const auto within = [&](int64_t longest, size_t max_states) {
    const bool is_chain = longest < kUnbounded || min > kTailLength;
    return WithLength(Avoiding(texts, is_chain ? StartOf(barrier_) : barrier_), min, longest,
                      max_states);
  };
  if (const auto exact = within(max, counted <= kShortLength ? kStatesForShort : kStatesForLong)) {
    return opened(Chain(*exact, spelling));
  }
  const std::optional<Automaton> long_enough = within(kUnbounded, kStatesForShort);
  if (!long_enough) RefuseSchema("a `minLength` of {} is too long to be enforced here", min);
  const Symbol string = opened(Chain(*long_enough, spelling));
  if (max == kUnbounded) return string;
  return rules_.Checked(
      string, spelling.escapes ? JsonLengthCheck(max) : BareLengthCheck(max, spelling.end));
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

Symbol TextRules::Chain(const Automaton& texts, const Spelling& spelling) {
  if (texts.empty()) return rules_.Add({});
  const auto [known, is_new] =
      chains_.try_emplace({Flattened(texts), spelling.escapes, spelling.end});
  if (!is_new) return known->second;

  std::vector<Symbol> states(texts.states.size());
  for (Symbol& state : states) state = rules_.Declare();
  const std::map<int, Characters> fallbacks = FindFallbacks(texts);
  for (int index = 0; index < std::ssize(states); ++index) {
    Alternatives alternatives;
    if (texts.states[index].accepts) alternatives.push_back({Literal(spelling.end)});
    for (const auto& [target, set] : ByTarget(texts.states[index])) {
      const auto step = [&, next = states[target]](const Characters& characters) {
        return Step(characters, spelling.escapes, next);
      };
      // A loop stays in its own rule, where XGrammar has a fast path for it.
      const auto common = fallbacks.find(target);
      if (target == index || common == fallbacks.end() || !Has(set, common->second)) {
        std::ranges::move(step(set), std::back_inserter(alternatives));
        continue;
      }
      alternatives.push_back({rules_.Add(step(common->second))});
      alternatives.push_back({rules_.Add(step(Without(set, common->second)))});
    }
    rules_.Define(states[index], std::move(alternatives));
    if (spelling.escapes) rules_.Expect(states[index], after_json_);
  }
  return known->second = states[0];
}

// A counted repeat takes all but the last characters. Since a tail of known length always follows
// it, XGrammar can judge most tokens without knowing the count.
Symbol TextRules::LongJsonString(int64_t min_length, int64_t max_length) {
  Alternatives alternatives;
  Symbol tail = rules_.Add({{Literal("\"")}});
  for (int length = 0; length < kTailLength; ++length) {
    if (length >= min_length) alternatives.push_back({tail});
    tail = rules_.Add(Step(kAll, /*escapes=*/true, tail));
    rules_.Expect(tail, after_json_);
  }
  if (!counted_character_) {
    // It names no rule, since XGrammar does not count a match that ends inside another.
    Alternatives character = EscapesOf(kAll);
    for (Sequence& escape : character) escape.insert(escape.begin(), Literal("\\"));
    character.push_back({OneOf(Without(kAll, kNeverBareInJson))});
    counted_character_ = rules_.Declare();
    rules_.Define(*counted_character_, std::move(character));
    // With the quote, a token that is longer than the tail is not offered, and so needs no judging.
    Sequence following(kTailLength, *counted_character_);
    following.push_back(Literal("\""));
    rules_.ExpectAfterCounted(*counted_character_, std::move(following));
  }
  if (min_length <= kTailLength) alternatives.push_back({tail});
  const int64_t fewest = std::max<int64_t>(min_length - kTailLength, 1);
  const std::string counts = fmt::format("{{{},{}}}", fewest, max_length - kTailLength);
  alternatives.push_back({{counted_character_->rule, counts}, tail});
  return rules_.Add(std::move(alternatives));
}

}  // namespace conclave
