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

namespace conclave {

struct TextSet {
  Automaton texts = AnyText();
  int64_t min_length = 0;
  int64_t max_length = kUnbounded;
};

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

  Symbol String(const TextSet& set, const Spelling& spelling);
  Symbol Chain(const Automaton& texts, const Spelling& spelling);
  Symbol LongJsonString(int64_t min_length, int64_t max_length);
  // One of the characters, and then `next`.
  Alternatives Step(const Characters& characters, bool escapes, const Symbol& next);

  Rules& rules_;
  const std::string barrier_;
  Sequence after_json_ = {{.text = R"([ \n\r\t,:}\]])"}};
  std::map<std::tuple<std::vector<int>, bool, std::string>, Symbol> chains_;
  std::optional<Symbol> counted_character_;
};

}  // namespace conclave
