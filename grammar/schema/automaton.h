// Sets of texts, as deterministic automata over code points. XGrammar's own work on bytes, so they
// can neither count characters nor tell which of them JSON must escape.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace conclave::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;
// A length or count at which there is no limit.
inline constexpr int64_t kUnbounded = 1'000'000'000;

struct CharacterRange {
  char32_t first;
  char32_t last;

  auto operator<=>(const CharacterRange&) const = default;
};

// Sorted, and with gaps between the ranges.
using Characters = std::vector<CharacterRange>;

Characters Merged(std::vector<CharacterRange> ranges);
Characters Complement(const Characters& set);
Characters Without(const Characters& set, const Characters& removed);

struct Automaton {
  struct Edge {
    char32_t first;
    char32_t last;
    int target;
  };
  struct State {
    bool accepts = false;
    std::vector<Edge> edges;  // sorted
  };

  bool empty() const { return states.empty(); }
  bool Accepts(std::string_view text) const;

  // The first is the start. Each leads to one that accepts.
  std::vector<State> states;
};

// Describes a state, which is known by a list of numbers. `target` gives the index of another.
using StateKey = std::vector<int>;
using StateIndex = std::function<int(const StateKey&)>;
using StateMaker = std::function<Automaton::State(const StateKey&, const StateIndex& target)>;

// The automaton of all that `start` leads to. It refuses one that is very large.
Automaton Explore(const StateKey& start, const StateMaker& make);

Automaton AnyText();
Automaton OneOfTexts(const std::vector<std::string>& texts);
Automaton TextsContaining(std::string_view part);
Automaton Intersection(const Automaton& first, const Automaton& second);
Automaton Without(const Automaton& texts, const Automaton& removed);
// Nothing, if counting the characters takes more than `max_states`.
std::optional<Automaton> WithLength(const Automaton& texts, int64_t min, int64_t max,
                                    size_t max_states);

}  // namespace conclave::grammar
