#include "grammar/tables/state_graph.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

#include <absl/container/flat_hash_map.h>

#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using Edge = StateGraph::Edge;
using Label = std::array<int32_t, 5>;
// Whether a state ends the rule, and some of the edges at it.
using Signature = std::pair<bool, std::vector<Label>>;

constexpr int kNone = -1;
constexpr int kSeveral = -2;

Label LabelOf(const Edge& edge, int target = kNone) {
  return {static_cast<int32_t>(edge.kind), edge.first, edge.last, edge.callee, target};
}

Signature SignatureOf(bool ends_rule, std::vector<Label> labels) {
  std::ranges::sort(labels);
  labels.erase(std::unique(labels.begin(), labels.end()), labels.end());
  return {ends_rule, std::move(labels)};
}

// `leaders` has, for each state, one that stands for it and for itself.
Renaming Numbered(const std::vector<int>& leaders) {
  Renaming renaming{std::vector<int>(leaders.size())};
  for (int state = 0; state < std::ssize(leaders); ++state) {
    if (leaders[state] == state) renaming.names[state] = renaming.count++;
  }
  for (int state = 0; state < std::ssize(leaders); ++state) {
    renaming.names[state] = renaming.names[leaders[state]];
  }
  return renaming;
}

std::vector<int> Identity(size_t size) {
  std::vector<int> states(size);
  std::iota(states.begin(), states.end(), 0);
  return states;
}

// The states that only one other leads to. XGrammar comes back to a state that repeats a rule.
std::vector<bool> HaveOneSource(const StateGraph& rule, int start) {
  std::vector<int> sources(rule.states.size(), kNone);
  sources[start] = kSeveral;
  for (int state = 0; state < std::ssize(sources); ++state) {
    for (const Edge& edge : rule.states[state].edges) {
      int& source = sources[edge.target];
      source = source == kNone || source == state ? state : kSeveral;
      if (edge.kind == Edge::Kind::kRepeat) sources[state] = kSeveral;
    }
  }
  std::vector<bool> single;
  for (const int source : sources) single.push_back(source >= 0);
  return single;
}

}  // namespace

Renaming MergeBeginnings(const StateGraph& rule, int start) {
  const std::vector<bool> has_one_source = HaveOneSource(rule, start);
  std::vector<int> leaders = Identity(rule.states.size());
  // Each group's states are reached by the same texts.
  std::vector<std::vector<int>> groups;
  for (const int state : leaders) {
    if (!has_one_source[state]) groups.push_back({state});
  }
  while (!groups.empty()) {
    const std::vector<int> group = std::move(groups.back());
    groups.pop_back();
    std::map<int, std::vector<Label>> ways_in;
    for (const int state : group) {
      OnXGrammarProgress();
      leaders[state] = group.front();
      for (const Edge& edge : rule.states[state].edges) {
        if (has_one_source[edge.target]) ways_in[edge.target].push_back(LabelOf(edge));
      }
    }
    std::map<Signature, std::vector<int>> alike;
    for (auto& [target, labels] : ways_in) {
      alike[SignatureOf(rule.states[target].ends_rule, std::move(labels))].push_back(target);
    }
    for (auto& [signature, targets] : alike) groups.push_back(std::move(targets));
  }
  return Numbered(leaders);
}

Renaming MergeEndings(const StateGraph& rule, int start) {
  std::vector<int> leaders = Identity(rule.states.size());
  absl::flat_hash_map<Signature, int> known;
  std::vector<bool> seen(rule.states.size());
  seen[start] = true;
  // Depth first, with how many of each state's edges were followed.
  std::vector<std::pair<int, size_t>> path = {{start, 0}};
  while (!path.empty()) {
    OnXGrammarProgress();
    auto& [state, followed] = path.back();
    const auto& [ends_rule, edges] = rule.states[state];
    if (followed < edges.size()) {
      const int target = edges[followed++].target;
      if (!seen[target]) path.emplace_back(target, 0);
      seen[target] = true;
      continue;
    }
    std::vector<Label> labels;
    for (const Edge& edge : edges) {
      labels.push_back(LabelOf(edge, edge.target == state ? kNone : leaders[edge.target]));
    }
    leaders[state] =
        known.try_emplace(SignatureOf(ends_rule, std::move(labels)), state).first->second;
    path.pop_back();
  }
  return Numbered(leaders);
}

}  // namespace conclave::grammar
