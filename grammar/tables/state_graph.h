// A grammar as XGrammar runs it: an automaton over bytes for each rule, whose edges may call rules.
#pragma once

#include <cstdint>
#include <vector>

namespace conclave::grammar {

struct StateGraph {
  struct Edge {
    enum class Kind : uint8_t {
      kBytes,   // one byte, from `first` to `last`
      kEmpty,   // nothing
      kCall,    // one match of the rule that starts at `callee`
      kRepeat,  // from `first` to `last` such matches
    };

    Kind kind;
    int32_t target;
    int32_t first = 0;
    int32_t last = 0;
    int32_t callee = 0;
  };
  struct State {
    bool ends_rule = false;
    std::vector<Edge> edges;
  };

  std::vector<State> states;
};

// New names for the states of one rule, from 0 up. States that share a name can be merged. Both
// take one pass, however long the texts are that the rule's alternatives have in common.
struct Renaming {
  std::vector<int> names;
  int count = 0;
};
// Makes a(b|c) of ab|ac.
Renaming MergeBeginnings(const StateGraph& rule, int start);
// Makes (b|c)a of ba|ca.
Renaming MergeEndings(const StateGraph& rule, int start);

}  // namespace conclave::grammar
