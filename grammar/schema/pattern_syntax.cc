#include "grammar/schema/pattern_syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>

#include "base/printable.h"
#include "base/unicode.h"
#include "grammar/schema/refusal.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using Kind = PatternNode::Kind;

Characters Only(char32_t character) { return {{character, character}}; }

// What \d, \w and \s stand for. Empty for another letter.
Characters ClassNamed(int letter) {
  if (letter == 'd') return {{'0', '9'}};
  if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (letter != 's') return {};
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

// A general category of Unicode, such as L or Lu. Empty for another name.
Characters CategoryNamed(std::string_view name) {
  Characters set;
  for (char32_t character = 0; character <= kLastCharacter && !name.empty(); ++character) {
    OnXGrammarProgress();
    const std::string_view category = utf8proc_category_string(static_cast<int32_t>(character));
    if (!category.starts_with(name)) continue;
    if (set.empty() || set.back().last + 1 < character) set.push_back({character, character});
    set.back().last = character;
  }
  return set;
}

Characters InBothCases(Characters set) {
  for (char32_t upper = 'A'; upper <= 'Z'; ++upper) {
    const Characters pair = {{upper, upper}, {upper + ('a' - 'A'), upper + ('a' - 'A')}};
    if (Without(pair, Merged(set)) != pair) set.insert(set.end(), pair.begin(), pair.end());
  }
  return Merged(std::move(set));
}

class PatternParser {
 public:
  explicit PatternParser(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  PatternNode Parse() {
    ignores_case_ = Take("(?i)");
    dot_takes_all_ = Take("(?s)");
    PatternNode node = ReadChoice();
    if (!rest_.empty()) Fail("a `)` that closes nothing");
    return node;
  }

 private:
  [[noreturn]] void Fail(std::string_view reason) const { RefusePattern(pattern_, reason); }

  bool Take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t TakeCharacter() {
    if (rest_.empty()) Fail("an unfinished escape or class");
    size_t size = 0;
    const char32_t character = NextCharacter(rest_, size);
    rest_.remove_prefix(size);
    return character;
  }

  std::optional<uint32_t> TakeNumber(int base, size_t max_digits) {
    uint32_t number = 0;
    const std::string_view digits = rest_.substr(0, max_digits);
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, base);
    if (error != std::errc()) return std::nullopt;
    rest_.remove_prefix(end - digits.begin());
    return number;
  }

  PatternNode ReadChoice() {
    OnXGrammarProgress();
    PatternNode choice{Kind::kChoice};
    do {
      std::vector<PatternNode> parts;
      while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
        parts.push_back(ReadRepeat());
      }
      choice.parts.push_back({Kind::kSequence, std::move(parts)});
    } while (Take("|"));
    return choice;
  }

  PatternNode ReadRepeat() {
    PatternNode node = ReadAtom();
    PatternNode repeat{.kind = Kind::kRepeat, .max = kUnbounded};
    if (Take("+")) {
      repeat.min = 1;
    } else if (Take("?")) {
      repeat.max = 1;
    } else if (!Take("*") && !ReadCounts(repeat)) {
      return node;
    }
    Take("?");  // A lazy repeat matches the same texts.
    repeat.parts.push_back(std::move(node));
    return repeat;
  }

  // A brace that opens no counts stands for itself.
  bool ReadCounts(PatternNode& repeat) {
    constexpr size_t kMaxDigits = 9;
    const std::string_view before = rest_;
    if (!Take("{")) return false;
    const std::optional<uint32_t> min = TakeNumber(10, kMaxDigits);
    const std::optional<uint32_t> max = Take(",") ? TakeNumber(10, kMaxDigits) : min;
    if (!(min || max) || !Take("}")) {
      rest_ = before;
      return false;
    }
    repeat.min = min.value_or(0);
    repeat.max = max.value_or(kUnbounded);
    if (repeat.min > repeat.max) Fail("counts in the wrong order");
    return true;
  }

  PatternNode ReadAtom() {
    if (Take("^") || Take("\\A")) return {Kind::kStart};
    if (Take("$") || Take("\\Z") || Take("\\z")) return {Kind::kEnd};
    if (Take("(")) return ReadGroup();
    if (Take("*") || Take("+") || Take("?")) Fail("a repeat of nothing");
    PatternNode node{Kind::kCharacter};
    if (Take(".")) {
      const Characters line_ends = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      node.characters = Complement(dot_takes_all_ ? Characters() : line_ends);
    } else {
      node.characters = Take("[") ? ReadClass() : Folded(ReadCharacters());
    }
    return node;
  }

  PatternNode ReadGroup() {
    PatternNode group;
    if (Take("?<=") || Take("?<!")) Fail("a lookbehind");
    if (Take("?=")) {
      group.kind = Kind::kAhead;
    } else if (Take("?!")) {
      group.kind = Kind::kNotAhead;
    } else if (Take("?<") || Take("?P<")) {
      while (!Take(">")) TakeCharacter();
    } else if (!Take("?:") && Take("?")) {
      Fail("a flag or a kind of group that is not supported");
    }
    group.parts.push_back(ReadChoice());
    if (!Take(")")) Fail("a `(` that is never closed");
    return group;
  }

  Characters Folded(Characters set) const {
    return ignores_case_ ? InBothCases(std::move(set)) : set;
  }

  Characters ReadClass() {
    const bool negated = Take("^");
    std::vector<CharacterRange> ranges;
    const auto is_single = [](const Characters& set) { return set == Only(set[0].first); };
    while (!Take("]")) {
      if (Take("[:")) Fail("a POSIX class");
      Characters set = ReadCharacters();
      if (is_single(set) && !rest_.starts_with("-]") && Take("-")) {
        const Characters end = ReadCharacters();
        if (is_single(end) && end[0].last < set[0].first) Fail("a range in the wrong order");
        // Beside a class such as \w, a hyphen stands for itself.
        set.push_back(is_single(end) ? CharacterRange{set[0].first, end[0].last} : Only('-')[0]);
        ranges.insert(ranges.end(), end.begin(), end.end());
      }
      ranges.insert(ranges.end(), set.begin(), set.end());
    }
    const Characters set = Folded(Merged(std::move(ranges)));
    return negated ? Complement(set) : set;
  }

  Characters ReadCharacters() {
    if (!Take("\\")) return Only(TakeCharacter());
    const char32_t character = TakeCharacter();
    const int letter = static_cast<int>(character);
    if (character > '~' || std::isalnum(letter) == 0) return Only(character);
    if (const Characters named = ClassNamed(std::tolower(letter)); !named.empty()) {
      return std::isupper(letter) != 0 ? Complement(named) : named;
    }
    constexpr std::u32string_view kControls = U"tnvfr";
    if (const size_t index = kControls.find(character); index != std::u32string_view::npos) {
      return Only('\t' + index);
    }
    if (letter == 'p') return ReadCategory();
    if (letter == 'P') return Complement(ReadCategory());
    if (letter == '0') return Only(0);
    if (letter == 'x') return Only(ReadHexadecimal(2));
    if (letter == 'U') return Only(ReadHexadecimal(8));
    if (letter == 'u') return Only(ReadUnicodeEscape());
    Fail(fmt::format("the escape \\{}", static_cast<char>(letter)));
  }

  Characters ReadCategory() {
    const size_t end = rest_.find('}');
    if (!rest_.starts_with('{') || end == std::string_view::npos) Fail("a malformed escape");
    Characters set = CategoryNamed(rest_.substr(1, end - 1));
    if (set.empty()) Fail("a \\p that names no general category, such as L or Nd");
    rest_.remove_prefix(end + 1);
    return set;
  }

  char32_t ReadHexadecimal(size_t digits) {
    const bool has_braces = Take("{");
    const std::optional<uint32_t> code = TakeNumber(16, has_braces ? 8 : digits);
    if (!code || *code > kLastCharacter || (has_braces && !Take("}"))) Fail("a malformed escape");
    return *code;
  }

  char32_t ReadUnicodeEscape() {
    const char32_t code = ReadHexadecimal(4);
    if (code < 0xD800 || code > 0xDBFF || !Take("\\u")) return code;
    return 0x10000 + ((code & 0x3FF) << 10) + (ReadHexadecimal(4) & 0x3FF);
  }

  const std::string_view pattern_;
  std::string_view rest_;
  bool ignores_case_ = false;
  bool dot_takes_all_ = false;
};

}  // namespace

PatternNode ParsePattern(std::string_view pattern) { return PatternParser(pattern).Parse(); }

void RefusePattern(std::string_view pattern, std::string_view reason) {
  RefuseSchema("the `pattern` {} cannot be enforced, since it has {}", Printable(pattern, 60),
               reason);
}

}  // namespace conclave::grammar
