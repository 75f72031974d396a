// The rules for strings. XGrammar passes over the vocabulary once for each state of a grammar, and
// again in each step for the tokens that run past a rule's end. So a string is a chain of rules
// that each end with the next, and only the last holds what closes it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "grammar/schema/rules.h"

namespace conclave::grammar {

struct TextSet {
  Automaton texts = AnyText();
  int64_t min_length = 0;
  int64_t max_length = kUnbounded;
};

// The same texts. If the automaton counts characters, as for ^.{1,500}$, the lengths do so instead.
TextSet Simplified(const TextSet& set);

class TextRules {
 public:
  // No string may hold `barrier`, a closing tag, unless it is empty.
  TextRules(Rules& rules, std::string barrier) : rules_(rules), barrier_(std::move(barrier)) {}

  const std::string& barrier() const { return barrier_; }
  // For a grammar in which a JSON string may stand outside any array or object. Call it first.
  void LetAnythingFollow() { after_json_.clear(); }

  // With its quotes and escapes.
  Symbol Quoted(const TextSet& set);
  // As it is, followed by `end`.
  Symbol Bare(const TextSet& set, const std::string& end);
  // The same, for texts that cannot hold the barrier.
  Symbol Exactly(const Automaton& texts, const std::string& end = "");

 private:
  struct Spelling {
    bool escapes;
    std::string end;
  };

  struct Counted {
    Automaton texts;
    bool is_exact;  // If not, those that hold the start of the barrier may have any length.
  };

  struct Links {
    std::map<int, Characters> fallbacks;
    std::vector<Symbol> states;
  };

  Symbol String(const TextSet& texts_and_lengths, const Spelling& spelling);
  // The texts that have such a length and lack the barrier. Nothing, if that takes too many states.
  std::optional<Counted> Count(const Automaton& texts, int64_t min, int64_t max,
                               size_t max_states) const;
  Symbol Chain(const Automaton& texts, const Spelling& spelling);
  // The alternatives of one state, whose targets have their rules.
  Alternatives WaysOn(const Automaton& texts, int index, const Links& links,
                      const Spelling& spelling);
  Symbol LongJsonString(const Characters& characters, int64_t min_length, int64_t max_length);
  Symbol CountedCharacter(const Characters& characters);
  // One of the characters, and then `next`.
  Alternatives Step(const Characters& characters, bool escapes, const Symbol& next);

  Rules& rules_;
  const std::string barrier_;
  Sequence after_json_ = {{.text = R"([ \n\r\t,:}\]])"}};
  std::map<std::tuple<std::vector<int>, bool, std::string>, std::vector<Symbol>> loops_;
  std::map<Characters, Symbol> counted_characters_;
};

}  // namespace conclave::grammar
