#include "grammar/tables/reach.h"

#include <algorithm>
#include <array>
#include <compare>
#include <cstddef>
#include <utility>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using Edge = StateGraph::Edge;

// Past one of these, as in a rule that begins with itself, tokens are left undecided.
constexpr size_t kMaxPlacesInNode = 1024;
constexpr size_t kMaxNodes = 16'384;
constexpr size_t kMaxPlaces = 1 << 20;

// One way to have read some bytes.
struct Place {
  int32_t state;
  int32_t stack;      // a frame
  int32_t count = 0;  // of matches, if the state repeats a rule

  auto operator<=>(const Place&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Place& place) {
    return Hash::combine(std::move(hash), place.state, place.stack, place.count);
  }
};

// Where to go on when a rule ends.
struct Frame {
  Place caller{};
  const Edge* call = nullptr;
  bool is_in_sequel = false;
};
// The two frames that have no caller.
constexpr int32_t kOwnRule = 0;
constexpr int32_t kSequel = 1;

enum class Verdict : uint8_t { kRefused, kUndecided, kAllowed };

bool Takes(const Edge& edge, int byte) {
  return edge.kind == Edge::Kind::kBytes && edge.first <= byte && byte <= edge.last;
}

}  // namespace

class Reach::Automaton {
 public:
  static constexpr int kDead = 0;

  Automaton(const StateGraph& graph, Sequel sequel) : graph_(graph), sequel_(sequel) {
    Add({.verdict = Verdict::kRefused});
    Add({.verdict = Verdict::kUndecided, .is_open = true});
  }

  // Whether it is better to start afresh than to go on to another state.
  bool is_large() const { return nodes_.size() > kMaxNodes / 4 || places_ > kMaxPlaces / 4; }
  int Start(int32_t state) { return Add({{{state, kOwnRule}}, Verdict::kAllowed}); }
  // For a token that ends at the node.
  Verdict verdict(int node) const { return nodes_[node].verdict; }

  int Next(int node, uint8_t byte) {
    const int next = successors_[node][byte];
    return next == kNotYetKnown ? Learn(node, byte) : next;
  }

 private:
  static constexpr int kNotYetKnown = -1;
  static constexpr int kAllUndecided = 1;

  struct Node {
    std::vector<Place> places;  // those that can take a byte, sorted
    Verdict verdict = Verdict::kRefused;
    // Some way has gone past what is known, so nothing can be refused from here on.
    bool is_open = false;

    bool operator==(const Node&) const = default;
    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Node& node) {
      return Hash::combine(std::move(hash), node.places, node.verdict, node.is_open);
    }
  };

  int Add(Node node) {
    if (nodes_.size() == kMaxNodes || places_ > kMaxPlaces) return kAllUndecided;
    const auto [known, is_new] = indices_.try_emplace(node, nodes_.size());
    if (!is_new) return known->second;
    std::array<int16_t, 256>& successors = successors_.emplace_back();
    successors.fill(node.is_open ? kAllUndecided : kDead);
    for (const Place& place : node.places) {
      for (const Edge& edge : graph_.states[place.state].edges) {
        if (edge.kind != Edge::Kind::kBytes) continue;
        std::fill(&successors[edge.first], &successors[edge.last] + 1, kNotYetKnown);
      }
    }
    places_ += node.places.size();
    nodes_.push_back(std::move(node));
    return known->second;
  }

  [[gnu::noinline]] int Learn(int from, int byte) {
    // The bytes around this one that the same edges take.
    int first = 0;
    int last = 255;
    bool is_in_own_rule = false;
    for (const Place& place : nodes_[from].places) {
      for (const Edge& edge : graph_.states[place.state].edges) {
        if (edge.kind != Edge::Kind::kBytes) continue;
        for (const int cut : {edge.first, edge.last + 1}) {
          if (cut <= byte) first = std::max(first, cut);
          if (cut > byte) last = std::min(last, cut - 1);
        }
        if (!Takes(edge, byte)) continue;
        pending_.push_back({edge.target, place.stack, place.count});
        is_in_own_rule |= !frames_[place.stack].is_in_sequel;
      }
    }
    Node node = Spread(nodes_[from].is_open);
    const bool may_follow = !node.is_open && sequel_.kind == Sequel::Kind::kSufficient;
    node.verdict = is_in_own_rule || may_follow ? Verdict::kAllowed : Verdict::kUndecided;
    const int next = Add(std::move(node));
    std::fill(&successors_[from][first], &successors_[from][last] + 1, next);
    return next;
  }

  // Follows all that takes no byte from the pending places.
  Node Spread(bool is_open) {
    Node node{.is_open = is_open};
    absl::flat_hash_set<Place> seen;
    while (!pending_.empty() && seen.size() < kMaxPlacesInNode) {
      OnXGrammarProgress();
      const Place place = pending_.back();
      pending_.pop_back();
      if (!seen.insert(place).second) continue;
      const auto& [ends_rule, edges] = graph_.states[place.state];
      if (ends_rule) node.is_open |= !Return(place.stack);
      bool takes_bytes = false;
      for (const Edge& edge : edges) {
        takes_bytes |= edge.kind == Edge::Kind::kBytes;
        Follow(place, edge);
      }
      if (takes_bytes) node.places.push_back(place);
    }
    node.is_open |= !pending_.empty();
    pending_.clear();
    std::ranges::sort(node.places);
    return node;
  }

  void Follow(const Place& place, const Edge& edge) {
    if (edge.kind == Edge::Kind::kEmpty) {
      pending_.push_back({edge.target, place.stack});
    } else if (edge.kind == Edge::Kind::kCall) {
      const StateGraph::State& after = graph_.states[edge.target];
      const bool is_last = after.ends_rule && after.edges.empty();
      pending_.push_back({edge.callee, is_last ? place.stack : Push(place, edge)});
    } else if (edge.kind == Edge::Kind::kRepeat) {
      if (place.count >= edge.first) pending_.push_back({edge.target, place.stack});
      if (place.count < edge.last) pending_.push_back({edge.callee, Push(place, edge)});
    }
  }

  int32_t Push(const Place& caller, const Edge& call) {
    const auto [known, is_new] = frame_indices_.try_emplace({caller, &call}, frames_.size());
    if (is_new) frames_.push_back({caller, &call, frames_[caller.stack].is_in_sequel});
    return known->second;
  }

  // False if what comes next is unknown.
  bool Return(int32_t stack) {
    if (stack == kSequel) return false;
    if (stack == kOwnRule) {
      if (sequel_.kind >= Sequel::Kind::kNecessary) pending_.push_back({sequel_.start, kSequel});
      return sequel_.kind != Sequel::Kind::kUnknown;
    }
    const Place caller = frames_[stack].caller;
    const Edge& call = *frames_[stack].call;
    const bool repeats = call.kind == Edge::Kind::kRepeat;
    const int32_t count = caller.count + 1;
    if (!repeats || count >= call.first) pending_.push_back({call.target, caller.stack});
    if (repeats && count < call.last) pending_.push_back({caller.state, caller.stack, count});
    return true;
  }

  const StateGraph& graph_;
  const Sequel sequel_;
  std::vector<Node> nodes_;
  std::vector<std::array<int16_t, 256>> successors_;  // of each node, by byte
  absl::flat_hash_map<Node, int> indices_;
  size_t places_ = 0;  // in all nodes
  std::vector<Frame> frames_ = {{}, {.is_in_sequel = true}};
  absl::flat_hash_map<std::pair<Place, const Edge*>, int32_t> frame_indices_;
  std::vector<Place> pending_;
};

Reach::Reach(const StateGraph& graph, const TokenTree& tokens, Sequel sequel)
    : graph_(graph), tokens_(tokens), sequel_(sequel) {}

Reach::~Reach() = default;

void Reach::Sort(int32_t state, SortedTokens& sorted) {
  if (!automaton_ || automaton_->is_large()) {
    automaton_ = std::make_unique<Automaton>(graph_, sequel_);
  }
  sorted.allowed.clear();
  sorted.undecided.clear();
  Walk(0, automaton_->Start(state), sorted);
}

void Reach::Walk(int32_t tree_node, int node, SortedTokens& sorted) {
  OnXGrammarProgress();
  const TokenTree::Node& parent = tokens_.nodes[tree_node];
  for (int32_t index = parent.first_child; index < parent.end_child; ++index) {
    const int next = automaton_->Next(node, tokens_.bytes[index]);
    if (next == Automaton::kDead) continue;
    const TokenTree::Node& child = tokens_.nodes[index];
    std::vector<int32_t>& list =
        automaton_->verdict(next) == Verdict::kAllowed ? sorted.allowed : sorted.undecided;
    for (int32_t token = child.first_token; token < child.end_token; ++token) list.push_back(token);
    if (child.first_child < child.end_child) Walk(index, next, sorted);
  }
}

}  // namespace conclave::grammar
