// What limits an output's tokens besides a grammar: allowed_token_ids, bad_words and
// thinking_token_budget.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace conclave::grammar {

// Each token's bytes, as in control::Welcome.
using Vocabulary = std::shared_ptr<const std::vector<std::string>>;

// As in control::Decoding and control::ReasoningBudget.
struct TokenRules {
  struct Budget {
    int tokens = 0;
    std::string opening;
    std::vector<std::string> ends;
    std::vector<int32_t> closing;
    std::vector<int32_t> reopening;
  };

  std::vector<int32_t> allowed;
  std::vector<std::vector<int32_t>> banned_runs;
  std::optional<Budget> budget;
};

// Follows an output's reasoning by its text, since a model may spell a marker with other tokens
// than the tokenizer would.
class ReasoningMeter {
 public:
  // `budget` must outlive the meter.
  ReasoningMeter(const TokenRules::Budget& budget, Vocabulary vocabulary);

  void Push(int32_t token);
  void Pop();

  // The next token of the closing, once the budget is spent.
  std::optional<int32_t> forced() const;
  bool is_spent() const;
  // The reasoning has ended within its budget, or there is none.
  bool is_needless() const { return states_.back().phase == Phase::kClosed && !is_spent(); }

 private:
  enum class Phase : uint8_t { kUndecided, kOpen, kClosed };
  struct State {
    Phase phase = Phase::kUndecided;
    std::optional<int> tokens;  // empty if there has been no reasoning
    size_t closing_said = 0;
    size_t text_size = 0;
  };

  // Of an output that is still undecided, with all the text so far.
  void Decide(State& state) const;

  const TokenRules::Budget& budget_;
  Vocabulary vocabulary_;
  std::string text_;           // until the reasoning ends
  std::vector<State> states_;  // before each token, and after the last
};

// Takes out of a mask, as in SamplingRow::allowed, what the rules forbid after `output`. The
// closing of a reasoning goes before the other rules, but waits until the mask allows it. `meter`
// may be null.
void ApplyTokenRules(const TokenRules& rules, const ReasoningMeter* meter,
                     std::span<const int32_t> output, std::vector<uint32_t>& mask);

}  // namespace conclave::grammar
