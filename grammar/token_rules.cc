#include "grammar/token_rules.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "grammar/mask_bits.h"
#include "text/parsers/lookahead.h"

namespace conclave::grammar {
namespace {

void BanLast(std::span<const int32_t> run, std::span<const int32_t> output,
             std::vector<uint32_t>& mask) {
  if (run.empty() || run.size() > output.size() + 1) return;
  if (std::ranges::equal(run.first(run.size() - 1), output.last(run.size() - 1))) {
    Forbid(mask, run.back());
  }
}

void KeepOnly(std::span<const int32_t> tokens, std::vector<uint32_t>& mask) {
  std::vector<uint32_t> kept(mask.size());
  for (const int32_t token : tokens) {
    if (Allows(mask, token)) Allow(kept, token);
  }
  mask = std::move(kept);
}

}  // namespace

ReasoningMeter::ReasoningMeter(const TokenRules::Budget& budget, Vocabulary vocabulary)
    : budget_(budget), vocabulary_(std::move(vocabulary)), states_(1) {
  if (budget.opening.empty()) states_.back() = {.phase = Phase::kOpen, .tokens = 0};
}

void ReasoningMeter::Push(int32_t token) {
  State state = states_.back();
  if (state.phase != Phase::kClosed) text_ += (*vocabulary_)[token];
  if (state.phase == Phase::kUndecided) {
    Decide(state);
  } else if (state.phase == Phase::kOpen) {
    const auto has_come = [&](const std::string& end) {
      return text_.find(end, state.text_size - std::min(state.text_size, end.size() - 1)) !=
             std::string::npos;
    };
    const bool was_spent = is_spent();
    if (was_spent) state.closing_said = token == forced() ? state.closing_said + 1 : 0;
    if (state.closing_said == budget_.closing.size() ||
        std::ranges::any_of(budget_.ends, has_come)) {
      state.phase = Phase::kClosed;
    } else if (!was_spent) {
      state.tokens = state.tokens.value_or(0) + 1;
    }
  }
  state.text_size = text_.size();
  states_.push_back(state);
}

// As the parsers do.
void ReasoningMeter::Decide(State& state) const {
  const text::Lookahead opening = text::Lookahead(text_).ThenSpaces().Then(budget_.opening);
  if (opening.matched()) {
    state = {.phase = Phase::kOpen, .tokens = 0};
  } else if (!opening.ran_out()) {
    state.phase = Phase::kClosed;
  }
}

void ReasoningMeter::Pop() {
  states_.pop_back();
  text_.resize(states_.back().text_size);
}

bool ReasoningMeter::is_spent() const { return states_.back().tokens >= budget_.tokens; }

std::optional<int32_t> ReasoningMeter::forced() const {
  if (states_.back().phase != Phase::kOpen || !is_spent()) return std::nullopt;
  return budget_.closing[states_.back().closing_said];
}

void ApplyTokenRules(const TokenRules& rules, const ReasoningMeter* meter,
                     std::span<const int32_t> output, std::vector<uint32_t>& mask) {
  if (const std::optional<int32_t> forced = meter != nullptr ? meter->forced() : std::nullopt;
      forced && Allows(mask, *forced)) {
    return KeepOnly({&*forced, 1}, mask);
  }
  if (meter != nullptr && rules.budget && meter->is_spent()) {
    BanLast(rules.budget->reopening, output, mask);
  }
  if (!rules.allowed.empty()) KeepOnly(rules.allowed, mask);
  for (const std::vector<int32_t>& run : rules.banned_runs) BanLast(run, output, mask);
}

}  // namespace conclave::grammar
