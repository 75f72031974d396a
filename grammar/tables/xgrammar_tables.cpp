// Carries XGrammar's automata to the other files of this folder, and their results back. The suffix
// keeps scripts/lint from reading the library.

#include "grammar/xgrammar/xgrammar_prelude.h"

#include <compiled_grammar_impl.h>
#include <grammar_functor.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "grammar/tables/reach.h"
#include "grammar/tables/state_graph.h"

namespace xgrammar {
namespace {

using conclave::grammar::Sequel;
using conclave::grammar::StateGraph;
using Kind = StateGraph::Edge::Kind;
using Expression = Grammar::Impl::GrammarExpr;
using ExpressionType = Grammar::Impl::GrammarExprType;

// A token that runs further than this past its rule is left undecided.
constexpr size_t kMaxSequelStates = 256;

// Its edges are fit only to be compared.
StateGraph ForMerging(const FSMWithStartEnd& rule) {
  StateGraph graph;
  graph.states.resize(rule.NumStates());
  for (int state = 0; state < rule.NumStates(); ++state) {
    for (const FSMEdge& edge : rule.GetFsm().GetEdges(state)) {
      const Kind kind = edge.IsRepeatRef() ? Kind::kRepeat : Kind::kBytes;
      graph.states[state].edges.push_back({kind, edge.target, edge.min, edge.max});
    }
  }
  for (const int32_t state : rule.GetEnds()) graph.states[state].ends_rule = true;
  return graph;
}

// Whether what the grammar matches depends on more than its automata.
bool NeedsParser(const Grammar& grammar) {
  for (int32_t id = 0; id < grammar->NumRules(); ++id) {
    const Grammar::Impl::Rule& rule = grammar->GetRule(id);
    if (rule.is_lazy || rule.max_chars >= 0 || rule.max_tokens >= 0) return true;
  }
  for (int state = 0; state < grammar->complete_fsm.NumStates(); ++state) {
    for (const FSMEdge& edge : grammar->complete_fsm.GetEdges(state)) {
      if (edge.IsToken() || edge.IsExcludeToken() || edge.IsEOS()) return true;
    }
  }
  return false;
}

bool CallsItsRoot(const Grammar& grammar) {
  const CompactFSM& all = grammar->complete_fsm;
  for (int state = 0; state < all.NumStates(); ++state) {
    for (const FSMEdge& edge : all.GetEdges(state)) {
      const int32_t callee = edge.IsRepeatRef() ? all.GetRepeatEdgeInfo(edge.GetAuxIndex()).RuleId()
                                                : edge.GetRefRuleId();
      if (callee == grammar->GetRootRuleId()) return true;
    }
  }
  return false;
}

// All rules' states, and after them those of one rule's sequel.
class WholeGraph {
 public:
  explicit WholeGraph(const Grammar& grammar) : grammar_(grammar) {
    const CompactFSM& all = grammar->complete_fsm;
    graph_.states.resize(all.NumStates());
    for (int state = 0; state < all.NumStates(); ++state) {
      for (const FSMEdge& edge : all.GetEdges(state)) Edges(state).push_back(Translated(edge));
    }
    for (const auto& rule : grammar->per_rule_fsms) {
      for (const int32_t state : rule->GetFsm().GetEnds()) graph_.states[state].ends_rule = true;
    }
  }

  const StateGraph& graph() const { return graph_; }

  Sequel SetSequelOf(int32_t rule_id) {
    graph_.states.resize(grammar_->complete_fsm.NumStates());
    const Grammar::Impl::Rule& rule = grammar_->GetRule(rule_id);
    if (rule_id == grammar_->GetRootRuleId()) return {Sequel::Kind::kNothing};
    if (rule.lookahead_assertion_id == -1) return {Sequel::Kind::kUnknown};
    const int32_t start = AddState();
    const size_t most_states = start + kMaxSequelStates;
    for (const int32_t element : grammar_->GetGrammarExpr(rule.lookahead_assertion_id)) {
      if (!Append(grammar_->GetGrammarExpr(element), most_states)) break;
    }
    graph_.states.back().ends_rule = true;
    return {rule.is_exact_lookahead ? Sequel::Kind::kSufficient : Sequel::Kind::kNecessary, start};
  }

 private:
  std::vector<StateGraph::Edge>& Edges(int32_t state) { return graph_.states[state].edges; }
  int32_t StartOf(int32_t rule) const { return grammar_->per_rule_fsms[rule]->GetFsm().GetStart(); }

  int32_t AddState() {
    graph_.states.emplace_back();
    return static_cast<int32_t>(graph_.states.size()) - 1;
  }

  StateGraph::Edge Translated(const FSMEdge& edge) const {
    if (edge.IsCharRange()) return {Kind::kBytes, edge.target, edge.min, std::min(edge.max, 255)};
    if (edge.IsEpsilon()) return {Kind::kEmpty, edge.target};
    if (edge.IsRuleRef()) return {Kind::kCall, edge.target, 0, 0, StartOf(edge.GetRefRuleId())};
    const RepeatEdgeRef repeat = grammar_->complete_fsm.GetRepeatEdgeInfo(edge.GetAuxIndex());
    return {Kind::kRepeat, edge.target, repeat.Lower(), repeat.Upper(), StartOf(repeat.RuleId())};
  }

  // Leads from the last state to a new one.
  void Extend(StateGraph::Edge edge) {
    edge.target = AddState();
    Edges(edge.target - 1).push_back(edge);
  }

  // False if it is not followed to its end.
  bool Append(const Expression& element, size_t most_states) {
    switch (element.type) {
      case ExpressionType::kByteString:
        for (const uint8_t byte : element) {
          if (graph_.states.size() >= most_states) return false;
          Extend({Kind::kBytes, 0, byte, byte});
        }
        break;
      case ExpressionType::kRuleRef:
        Extend({Kind::kCall, 0, 0, 0, StartOf(element[0])});
        break;
      case ExpressionType::kRepeat:
        Extend({Kind::kRepeat, 0, element[1], element[2], StartOf(element[0])});
        break;
      case ExpressionType::kCharacterClass:
      case ExpressionType::kCharacterClassStar:
        AppendClass(GrammarFSMBuilder::CharacterClass(element));
        break;
      default:
        return false;
    }
    return graph_.states.size() < most_states;
  }

  void AppendClass(const FSMWithStartEnd& characters) {
    const auto first = static_cast<int32_t>(graph_.states.size());
    Edges(first - 1).push_back({Kind::kEmpty, first + characters.GetStart()});
    for (int state = 0; state < characters.NumStates(); ++state) {
      std::vector<StateGraph::Edge>& edges = Edges(AddState());
      for (const FSMEdge& edge : characters.GetFsm().GetEdges(state)) {
        edges.push_back(Translated(edge));
        edges.back().target += first;
      }
    }
    const int32_t after = AddState();
    for (const int32_t end : characters.GetEnds()) {
      Edges(first + end).push_back({Kind::kEmpty, after});
    }
  }

  const Grammar& grammar_;
  StateGraph graph_;
};

// Those at which a match can wait for a byte, in order.
std::vector<int> ReadingStates(const CompactFSMWithStartEnd& rule) {
  std::unordered_set<int> reachable;
  rule.GetReachableStates(&reachable);
  std::vector<int> states;
  std::copy_if(reachable.begin(), reachable.end(), std::back_inserter(states),
               [&](int state) { return rule.IsScanableState(state); });
  std::sort(states.begin(), states.end());
  return states;
}

}  // namespace

FSMWithStartEnd MergedInOnePass(const FSMWithStartEnd& rule) {
  FSMWithStartEnd merged = rule;
  for (const auto merge : {conclave::grammar::MergeBeginnings, conclave::grammar::MergeEndings}) {
    const conclave::grammar::Renaming renaming = merge(ForMerging(merged), merged.GetStart());
    merged = merged.RebuildWithMapping(renaming.names, renaming.count);
  }
  return merged;
}

void Rehearse(const Grammar& grammar) {
  CompileByParsing(/*max_bytes=*/0, grammar, TokenizerInfo(std::vector<std::string>()));
}

std::optional<CompiledGrammar> CompileWithin(size_t max_bytes, const Grammar& source,
                                             const TokenizerInfo& tokens,
                                             const conclave::grammar::TokenTree& tree) {
  const auto compiled = std::make_shared<CompiledGrammar::Impl>();
  const Grammar& grammar = compiled->grammar = GrammarOptimizer::Apply(source);
  // Both ways of sorting tokens assume that nothing follows the root, so this makes a new one.
  if (CallsItsRoot(grammar)) {
    return CompileWithin(max_bytes, Grammar::Concat({source}), tokens, tree);
  }
  const auto if_within = [&](const std::optional<CompiledGrammar>& whole) {
    return whole && HeldBytes(*whole) <= max_bytes ? whole : std::nullopt;
  };
  if (NeedsParser(grammar)) return if_within(CompileByParsing(max_bytes, source, tokens));
  compiled->tokenizer_info = tokens;

  WholeGraph whole(grammar);
  conclave::grammar::SortedTokens sorted;
  size_t bytes = 0;
  for (int32_t rule = 0; rule < grammar->NumRules(); ++rule) {
    const std::vector<int> states = ReadingStates(grammar->per_rule_fsms[rule]->GetFsm());
    if (states.empty()) continue;
    conclave::grammar::Reach reach(whole.graph(), tree, whole.SetSequelOf(rule));
    for (const int state : states) {
      reach.Sort(state, sorted);
      AdaptiveTokenMask mask(tokens.GetVocabSize(), tokens.GetSortedDecodedVocab(), sorted.allowed,
                             sorted.undecided);
      bytes += MemorySize(mask);
      if (bytes > max_bytes) return std::nullopt;
      const ParserState key(rule, grammar->GetRule(rule).body_expr_id, state,
                            ParserState::kNoPrevInputPos, 0);
      compiled->adaptive_token_mask_cache.emplace(key, std::move(mask));
    }
  }
  return if_within(CompiledGrammar(compiled));
}

size_t HeldBytes(const CompiledGrammar& compiled) {
  // A node's links and hash, and the allocator's headers.
  constexpr size_t kOverheadBytes = 64;
  const size_t states = compiled.ImplPtr()->adaptive_token_mask_cache.size();
  return compiled.MemorySizeBytes() + states * kOverheadBytes;
}

}  // namespace xgrammar
