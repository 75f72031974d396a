// Sorts the vocabulary for each state of a rule. XGrammar would do that by giving every token to
// its parser. This makes a deterministic automaton of as much of the rule as tokens reach, so that
// a byte of a token takes one look-up.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "grammar/tables/state_graph.h"
#include "grammar/tables/token_tree.h"

namespace conclave::grammar {

// What is known of the text after a rule.
struct Sequel {
  enum class Kind : uint8_t {
    kNothing,
    kUnknown,
    kNecessary,   // it begins with a match of the rule at `start`
    kSufficient,  // and any beginning of such a match may follow
  };

  Kind kind = Kind::kUnknown;
  int32_t start = 0;
};

// Both are in rising order. Other tokens are refused.
struct SortedTokens {
  std::vector<int32_t> allowed;
  // XGrammar judges these when it makes a mask, and then knows what called the rule.
  std::vector<int32_t> undecided;
};

class Reach {
 public:
  // Both must outlive this, and not change meanwhile.
  Reach(const StateGraph& graph, const TokenTree& tokens, Sequel sequel);
  ~Reach();

  // For the tokens whose first byte an edge of `state` itself takes.
  void Sort(int32_t state, SortedTokens& sorted);

 private:
  class Automaton;

  void Walk(int32_t tree_node, int node, SortedTokens& sorted);

  const StateGraph& graph_;
  const TokenTree& tokens_;
  const Sequel sequel_;
  std::unique_ptr<Automaton> automaton_;
};

}  // namespace conclave::grammar
