#include "grammar/schema/automaton.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/unicode.h"
#include "grammar/schema/refusal.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using Transition = Automaton::Edge;
using State = Automaton::State;

constexpr size_t kMaxStates = 20'000;
constexpr int kNowhere = -1;
// A chain takes a round for each link, and has little to gain.
constexpr int kMaxMergingRounds = 48;

int Follow(const Automaton& automaton, int state, char32_t character) {
  if (state == kNowhere) return kNowhere;
  const std::vector<Transition>& edges = automaton.states[state].edges;
  const auto edge = std::ranges::lower_bound(edges, character, {}, &Transition::last);
  return edge != edges.end() && edge->first <= character ? edge->target : kNowhere;
}

int StartOf(const Automaton& automaton) { return automaton.empty() ? kNowhere : 0; }

std::vector<Transition> Renamed(const std::vector<Transition>& edges,
                                const std::vector<int>& names) {
  std::vector<Transition> renamed;
  for (const Transition& edge : edges) {
    const int target = names[edge.target];
    if (target == kNowhere) continue;
    if (!renamed.empty() && renamed.back().target == target &&
        renamed.back().last + 1 == edge.first) {
      renamed.back().last = edge.last;
    } else {
      renamed.push_back({edge.first, edge.last, target});
    }
  }
  return renamed;
}

// New names must first appear in rising order.
Automaton Renamed(const Automaton& automaton, const std::vector<int>& names) {
  Automaton renamed;
  for (size_t index = 0; index < names.size(); ++index) {
    const State& state = automaton.states[index];
    if (names[index] != std::ssize(renamed.states)) continue;
    renamed.states.push_back({state.accepts, Renamed(state.edges, names)});
  }
  return renamed;
}

Automaton WithoutDeadEnds(const Automaton& automaton) {
  std::vector<std::vector<int>> sources(automaton.states.size());
  std::vector<int> pending;
  for (int index = 0; index < std::ssize(sources); ++index) {
    for (const Transition& edge : automaton.states[index].edges)
      sources[edge.target].push_back(index);
    if (automaton.states[index].accepts) pending.push_back(index);
  }
  std::vector<int> names(sources.size(), kNowhere);
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (std::exchange(names[state], 0) == 0) continue;
    pending.insert(pending.end(), sources[state].begin(), sources[state].end());
  }
  int count = 0;
  for (int& name : names) name = name == kNowhere ? kNowhere : count++;
  return Renamed(automaton, names);
}

// Moore's algorithm. Each state that it saves is one less pass over the vocabulary.
Automaton WithAlikeStatesMerged(Automaton automaton) {
  std::vector<int> groups(automaton.states.size());
  for (int round = 0; round < kMaxMergingRounds; ++round) {
    std::map<std::vector<int>, int> known;
    std::vector<int> finer;
    for (const State& state : automaton.states) {
      std::vector<int> signature = {state.accepts};
      for (const auto& [first, last, target] : Renamed(state.edges, groups)) {
        signature.insert(signature.end(),
                         {static_cast<int>(first), static_cast<int>(last), target});
      }
      finer.push_back(known.emplace(std::move(signature), known.size()).first->second);
    }
    if (finer == groups) return Renamed(automaton, groups);
    groups = std::move(finer);
  }
  return automaton;
}

std::optional<Automaton> ExploreWithin(size_t max_states, const StateKey& start,
                                       const StateMaker& make) {
  std::map<StateKey, int> indices;
  std::vector<const StateKey*> keys;
  const StateIndex index_of = [&](const StateKey& key) {
    const auto [place, is_new] = indices.try_emplace(key, keys.size());
    if (is_new) keys.push_back(&place->first);
    return place->second;
  };
  index_of(start);
  Automaton automaton;
  while (automaton.states.size() < keys.size()) {
    OnXGrammarProgress();
    if (keys.size() > max_states) return std::nullopt;
    automaton.states.push_back(make(*keys[automaton.states.size()], index_of));
  }
  return WithAlikeStatesMerged(WithoutDeadEnds(automaton));
}

// The texts of `first` for which `second` gives the answer `wanted`.
Automaton Product(const Automaton& first, const Automaton& second, bool wanted) {
  if (first.empty()) return {};
  return Explore({0, StartOf(second)}, [&](const StateKey& key, const StateIndex& target) {
    const State& left = first.states[key[0]];
    const State right = key[1] == kNowhere ? State() : second.states[key[1]];
    std::set<char32_t> cuts;
    for (const State* each : {&left, &right}) {
      for (const Transition& edge : each->edges) cuts.insert({edge.first, edge.last + 1});
    }
    State state{left.accepts && right.accepts == wanted};
    for (auto cut = cuts.begin(); cut != cuts.end(); ++cut) {
      const StateKey next = {Follow(first, key[0], *cut), Follow(second, key[1], *cut)};
      if (next[0] == kNowhere || (wanted && next[1] == kNowhere)) continue;
      state.edges.push_back({*cut, *std::next(cut) - 1, target(next)});
    }
    return state;
  });
}

std::u32string Decoded(std::string_view text) {
  std::u32string characters;
  for (size_t offset = 0; offset < text.size();) characters += NextCharacter(text, offset);
  return characters;
}

}  // namespace

Characters Merged(std::vector<CharacterRange> ranges) {
  std::ranges::sort(ranges);
  Characters set;
  for (const CharacterRange& range : ranges) {
    if (set.empty() || set.back().last + 1 < range.first) set.push_back(range);
    set.back().last = std::max(set.back().last, range.last);
  }
  return set;
}

Characters Complement(const Characters& set) {
  Characters others;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) others.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= kLastCharacter) others.push_back({next, kLastCharacter});
  return others;
}

Characters Without(const Characters& set, const Characters& removed) {
  Characters others = Complement(set);
  others.insert(others.end(), removed.begin(), removed.end());
  return Complement(Merged(std::move(others)));
}

bool Automaton::Accepts(std::string_view text) const {
  int state = StartOf(*this);
  for (const char32_t character : Decoded(text)) state = Follow(*this, state, character);
  return state != kNowhere && states[state].accepts;
}

Automaton Explore(const StateKey& start, const StateMaker& make) {
  std::optional<Automaton> automaton = ExploreWithin(kMaxStates, start, make);
  if (!automaton) {
    RefuseSchema(
        "it is too complex: a `pattern`, a `multipleOf`, or the texts that `not` or "
        "`additionalProperties` must leave out, need over {} states",
        kMaxStates);
  }
  return *std::move(automaton);
}

Automaton AnyText() { return {{{.accepts = true, .edges = {{0, kLastCharacter, 0}}}}}; }

Automaton OneOfTexts(const std::vector<std::string>& texts) {
  std::set<std::u32string> sorted;
  for (const std::string& text : texts) sorted.insert(Decoded(text));
  Automaton tree{{State()}};
  for (const std::u32string& text : sorted) {
    int state = 0;
    for (const char32_t character : text) {
      if (Follow(tree, state, character) == kNowhere) {
        tree.states[state].edges.push_back(
            {character, character, static_cast<int>(tree.states.size())});
        tree.states.emplace_back();
      }
      state = Follow(tree, state, character);
    }
    tree.states[state].accepts = true;
  }
  return WithoutDeadEnds(tree);
}

Automaton TextsContaining(std::string_view part) {
  const std::u32string wanted = Decoded(part);
  const std::set<char32_t> letters(wanted.begin(), wanted.end());
  // A state is known by how much of the part the text ends with.
  return Explore({0}, [&](const StateKey& key, const StateIndex& target) {
    if (key[0] == std::ssize(wanted)) return State{true, {{0, kLastCharacter, target(key)}}};
    State state;
    char32_t next = 0;
    for (const char32_t letter : letters) {
      std::u32string end = wanted.substr(0, key[0]) + letter;
      while (!wanted.starts_with(end)) end.erase(0, 1);
      if (letter > next) state.edges.push_back({next, letter - 1, 0});
      state.edges.push_back({letter, letter, target({static_cast<int>(end.size())})});
      next = letter + 1;
    }
    state.edges.push_back({next, kLastCharacter, 0});
    return state;
  });
}

Automaton Intersection(const Automaton& first, const Automaton& second) {
  return Product(first, second, /*wanted=*/true);
}

Automaton Without(const Automaton& texts, const Automaton& removed) {
  return Product(texts, removed, /*wanted=*/false);
}

std::optional<Automaton> WithLength(const Automaton& texts, int64_t min, int64_t max,
                                    size_t max_states) {
  if (texts.empty() || (min == 0 && max == kUnbounded)) return texts;
  return ExploreWithin(max_states, {0, 0}, [&](const StateKey& key, const StateIndex& target) {
    const int length = key[1];
    State state{texts.states[key[0]].accepts && length >= min};
    if (length == max) return state;
    const int longer = length + (max < kUnbounded || length < min ? 1 : 0);
    for (const Transition& edge : texts.states[key[0]].edges) {
      state.edges.push_back({edge.first, edge.last, target({edge.target, longer})});
    }
    return state;
  });
}

}  // namespace conclave::grammar
