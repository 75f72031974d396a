// Builds a grammar in XGrammar's EBNF.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/schema/automaton.h"

namespace conclave::grammar {

struct Symbol {
  static constexpr int kNoRule = -1;

  int rule = kNoRule;
  std::string text;  // EBNF that names no rule, or what follows the rule's name

  auto operator<=>(const Symbol&) const = default;
};

using Sequence = std::vector<Symbol>;
using Alternatives = std::vector<Sequence>;

Symbol Literal(std::string_view text);
// It has at least one character.
Symbol OneOf(const Characters& characters);

// A rule that can match nothing is left out, with every alternative that needs it. So an output
// never comes to a dead end.
class Rules {
 public:
  // For recursion: a rule can be used before it is defined.
  Symbol Declare();
  void Define(const Symbol& rule, Alternatives alternatives);
  // Equal alternatives give the same rule.
  Symbol Add(Alternatives alternatives);
  Symbol Repeat(const Symbol& rule, int64_t min, int64_t max);

  // `check` is from grammar/schema/late_checks.h.
  Symbol Checked(const Symbol& value, std::string_view check);
  // Tells XGrammar what must follow a rule, which lets it judge more tokens ahead of time.
  void Expect(const Symbol& rule, Sequence following);
  // The same for a rule that is only used in a bounded repeat, and that `following` can always
  // follow. XGrammar then counts its matches instead of unrolling them.
  void ExpectAfterCounted(const Symbol& rule, Sequence following);

  // Call these only when every rule that was declared is defined.
  bool CanMatch(const Symbol& rule);
  std::string Ebnf(const Symbol& root);

 private:
  struct Rule {
    std::string name;
    Alternatives alternatives;
    std::string attributes;
    Sequence following;
  };

  void FindUsable();

  std::vector<Rule> rules_;
  std::vector<bool> usable_;  // for the rules that FindUsable has seen
  std::map<Alternatives, Symbol> known_;
};

}  // namespace conclave::grammar
