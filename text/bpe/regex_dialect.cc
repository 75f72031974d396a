#include "text/bpe/regex_dialect.h"

#include <cctype>
#include <vector>

#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"

namespace conclave::text::bpe {
namespace {

constexpr int kMaxClassDepth = 16;

// A set of characters: what can stand between PCRE2's brackets, and whole expressions besides.
struct CharacterSet {
  std::string members;
  std::vector<std::string> others;

  std::string Expression(bool negated = false) const {
    if (others.empty()) return fmt::format("[{}{}]", negated ? "^" : "", members);
    std::string choice = members.empty() ? "(?!)" : "[" + members + "]";
    for (const std::string& other : others) choice += "|" + other;
    return negated ? "(?:(?!" + choice + ")(?s:.))" : "(?>" + choice + ")";
  }
};

class Translator {
 public:
  Translator(std::string_view expression, absl::FunctionRef<bool(std::string_view)> is_script)
      : rest_(expression), is_script_(is_script) {}

  absl::StatusOr<std::string> Translate() {
    while (!rest_.empty()) {
      if (Consume("(")) {
        RETURN_IF_ERROR(OpenGroup());
      } else if (Consume(")")) {
        if (group_starts_.empty()) return InvalidArgument("a parenthesis is not opened");
        atom_start_ = group_starts_.back();
        group_starts_.pop_back();
        output_ += ')';
      } else if (!TranslateInterval()) {
        ASSIGN_OR_RETURN(const std::string atom, Atom());
        atom_start_ = output_.size();
        output_ += atom;
      }
    }
    return output_;
  }

 private:
  bool Consume(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return std::string(taken);
  }

  std::string TakeCharacter() { return rest_.empty() ? "" : Take(FirstSequence(rest_).size); }

  absl::Status OpenGroup() {
    group_starts_.push_back(output_.size());
    output_ += '(';
    if (!rest_.starts_with('?') && !rest_.starts_with('*')) return absl::OkStatus();
    for (const std::string_view kind : {"?:", "?=", "?!", "?<", "?>", "?i:", "?-i:"}) {
      if (rest_.starts_with(kind)) return absl::OkStatus();
    }
    // Further on, Ruby's (?i) would also regroup the alternatives that follow.
    if (output_.size() == 1 && rest_.starts_with("?i)")) return absl::OkStatus();
    return Unimplemented("the group ({} is not supported", Printable(rest_, 8));
  }

  // {,n} is an interval. {n,m}+ is not possessive, nor is {n}? lazy: both repeat the repetition.
  bool TranslateInterval() {
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (rest_[0] != '{' || end == std::string_view::npos || rest_[end] != '}') return false;
    if (rest_.starts_with("{}") || rest_.starts_with("{,}")) return false;
    std::string interval = Take(end + 1);
    if (interval[1] == ',') interval.insert(1, "0");
    output_ += interval;
    const bool exact = interval.find(',') == std::string::npos;
    if (rest_.starts_with('+') || (exact && rest_.starts_with('?'))) {
      output_.insert(atom_start_, "(?:");
      output_ += ')';
    }
    return true;
  }

  absl::StatusOr<std::string> Atom() {
    if (Consume("[")) return Class(0);
    if (!Consume("\\")) return TakeCharacter();
    if (Consume("b")) return fmt::format("(?:(?<={0})(?!{0})|(?<!{0})(?={0}))", Word());
    if (Consume("B")) return fmt::format("(?:(?<={0})(?={0})|(?<!{0})(?!{0}))", Word());
    if (Consume("w")) return Word();
    if (Consume("W")) return "[^" + Word().substr(1);
    if (rest_.find_first_of("AzZ123456789") == 0) return "\\" + Take(1);
    CharacterSet set;
    RETURN_IF_ERROR(AddEscape(set));
    return set.Expression();
  }

  // Outside brackets, Oniguruma also counts Latin-1's superscripts and fractions.
  static std::string Word() { return fmt::format(R"([{}\xB2\xB3\xB9\xBC-\xBE])", kWordMembers); }

  // PCRE2 has neither nested classes nor intersections. Look-aheads stand in for them.
  absl::StatusOr<std::string> Class(int depth) {
    if (depth > kMaxClassDepth) return InvalidArgument("character classes are nested too deeply");
    const bool negated = Consume("^");
    std::string conditions;
    CharacterSet set;
    if (Consume("]")) set.members = "\\]";
    while (!Consume("]")) {
      if (rest_.empty()) return InvalidArgument("a character class is not closed");
      if (rest_.starts_with("[:")) return Unimplemented("POSIX classes are not supported");
      if (Consume("&&")) {
        conditions += "(?=" + set.Expression() + ")";
        set = {};
      } else if (Consume("[")) {
        ASSIGN_OR_RETURN(set.others.emplace_back(), Class(depth + 1));
      } else if (Consume("\\")) {
        RETURN_IF_ERROR(AddEscape(set));
      } else {
        set.members += Consume("^") ? "\\^" : TakeCharacter();
      }
    }
    if (!conditions.empty()) set = {.others = {conditions + set.Expression()}};
    return set.Expression(negated);
  }

  absl::Status AddEscape(CharacterSet& set) {
    const std::string letter = TakeCharacter();
    if (letter.empty()) return InvalidArgument("the expression ends in a backslash");
    if (letter == "s" || letter == "S") {
      // PCRE2's \s includes U+180E.
      set.members += letter == "s" ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (letter == "w" || letter == "h") {
      set.members += letter == "w" ? kWordMembers : "0-9A-Fa-f";
    } else if (letter == "W") {
      set.others.push_back(fmt::format("[^{}]", kWordMembers));
    } else if (letter == "u" || letter == "v") {
      set.members += "\\x{" + (letter == "u" ? Take(4) : "B") + "}";
    } else if (letter == "x") {
      set.members += "\\x" + Take(rest_.starts_with('{') ? rest_.find('}') + 1 : 2);
    } else if ((letter == "p" || letter == "P") && Consume("{")) {
      set.members += Property(letter == "P");
    } else if (std::isalnum(static_cast<unsigned char>(letter[0])) == 0 ||
               letter.find_first_of("adDefnrt") == 0) {
      set.members += "\\" + letter;
    } else {
      return Unimplemented("the escape \\{} is not supported", letter);
    }
    return absl::OkStatus();
  }

  // To PCRE2 a script's bare name includes the punctuation that is used with the script.
  std::string Property(bool negated) {
    if (Consume("^")) negated = !negated;
    const std::string name = Take(rest_.find('}'));
    return fmt::format("\\{}{{{}{}{}", negated ? 'P' : 'p', is_script_(name) ? "sc:" : "", name,
                       Take(1));
  }

  static constexpr std::string_view kWordMembers = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";

  std::string_view rest_;
  absl::FunctionRef<bool(std::string_view)> is_script_;
  std::string output_;
  std::vector<size_t> group_starts_;
  size_t atom_start_ = 0;
};

}  // namespace

absl::StatusOr<std::string> TranslateToPcre2(std::string_view expression,
                                             absl::FunctionRef<bool(std::string_view)> is_script) {
  return Translator(expression, is_script).Translate();
}

}  // namespace conclave::text::bpe
