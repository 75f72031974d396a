#include "worker/guidance/guide.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "grammar/work_limit.h"

namespace conclave::worker {
namespace {

// Long enough for a full batch of ordinary masks. A later one sits out a step instead.
constexpr std::chrono::milliseconds kPatience{5};
// Processor time for one token. An ordinary grammar takes a hundredth of it.
constexpr std::chrono::milliseconds kCostlyMask{10};

grammar::TokenRules TokenRulesOf(const control::Decoding& decoding) {
  grammar::TokenRules rules = {
      .allowed = {decoding.allowed_tokens().begin(), decoding.allowed_tokens().end()}};
  for (const v1::Tokens& run : decoding.banned_runs()) {
    rules.banned_runs.emplace_back(run.ids().begin(), run.ids().end());
  }
  if (!decoding.has_reasoning_budget()) return rules;
  const control::ReasoningBudget& budget = decoding.reasoning_budget();
  rules.budget = {.tokens = budget.tokens(),
                  .opening = budget.opening(),
                  .ends = {budget.ends().begin(), budget.ends().end()},
                  .closing = {budget.closing().begin(), budget.closing().end()},
                  .reopening = {budget.reopening().begin(), budget.reopening().end()}};
  return rules;
}

grammar::OutputRules RulesOf(const control::Decoding& decoding, grammar::Vocabulary vocabulary) {
  const control::Grammar& grammar = decoding.grammar();
  return {.begins_after = {grammar.begins_after().begin(), grammar.begins_after().end()},
          .end_tokens = {grammar.end_tokens().begin(), grammar.end_tokens().end()},
          .stop_tokens = {decoding.stop_tokens().begin(), decoding.stop_tokens().end()},
          .min_tokens = decoding.min_tokens(),
          .tokens = TokenRulesOf(decoding),
          .vocabulary = std::move(vocabulary)};
}

}  // namespace

Guide::Guide(const control::Submit& submit, MaskQueues& queues, std::function<void()> wake,
             grammar::Vocabulary vocabulary)
    : rules_(RulesOf(submit.decoding(), std::move(vocabulary))),
      queues_(queues),
      wake_(std::move(wake)),
      tokens_(submit.tokens().begin() + submit.prompt_length(), submit.tokens().end()) {
  const grammar::TokenRules& rules = rules_.tokens;
  if (rules.budget && !submit.decoding().has_grammar() && rules.allowed.empty() &&
      rules.banned_runs.empty()) {
    idle_tokens_ = rules.budget->tokens;
  }
}

bool Guide::Rouse(std::span<const int32_t> output, std::span<const int32_t> drafts) {
  grammar::ReasoningMeter meter(*rules_.tokens.budget, rules_.vocabulary);
  for (const int32_t token : output) meter.Push(token);
  if (meter.is_needless()) return false;
  tokens_.assign(output.begin(), output.end());
  drafts_.assign(drafts.begin(), drafts.end());
  Start(SharedGrammar());
  return true;
}

void Guide::Start(const absl::StatusOr<SharedGrammar>& grammar) {
  if (!grammar.ok()) return Finish(grammar.status());
  cursor_.emplace(grammar->compiled, rules_);
  grammar_is_costly_ = grammar->is_costly;
  Queue();
}

void Guide::Advance(std::span<const int32_t> tokens, std::span<const int32_t> drafts) {
  tokens_.assign(tokens.begin(), tokens.end());
  drafts_.assign(drafts.begin(), drafts.end());
  Queue();
}

void Guide::Queue() {
  {
    const Lock lock(mutex_);
    busy_ = true;
    awaited_until_ = std::chrono::steady_clock::now() + kPatience;
  }
  Post(IsCostly() ? queues_.costly : queues_.ordinary);
}

void Guide::Post(TaskQueue& queue) {
  queue.Post(tokens_.size(), [&queue, weak = weak_from_this()] {
    if (const std::shared_ptr<Guide> guide = weak.lock()) guide->Work(queue);
  });
}

void Guide::Work(const TaskQueue& queue) {
  if (&queue == &queues_.ordinary && IsCostly()) return Post(queues_.costly);
  const std::chrono::nanoseconds start = grammar::ProcessorTimeOfThread();
  const absl::Status status = cursor_->Advance(tokens_, drafts_);
  const int64_t tokens = std::max<int64_t>(std::ssize(tokens_) + std::ssize(drafts_), 1);
  was_costly_ = grammar::ProcessorTimeOfThread() - start > kCostlyMask * tokens;
  *grammar_is_costly_ = was_costly_;
  Finish(status);
}

void Guide::Finish(const absl::Status& status) {
  Lock lock(mutex_);
  busy_ = false;
  const bool has_rules = !rules_.tokens.allowed.empty() || !rules_.tokens.banned_runs.empty();
  status_ = WithContext(
      status, has_rules ? "the output cannot keep to allowed_token_ids, bad_words and any grammar"
                        : "the output's grammar cannot be followed");
  const bool missed = std::exchange(missed_, false);
  lock.unlock();
  finished_.notify_one();
  if (missed || !status.ok()) wake_();
}

void Guide::AwaitBriefly() {
  Lock lock(mutex_);
  finished_.wait_until(lock, awaited_until_,
                       [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !busy_; });
}

bool Guide::ready() {
  const Lock lock(mutex_);
  missed_ = busy_;
  return !busy_ && status_.ok();
}

absl::Status Guide::status() const {
  const Lock lock(mutex_);
  return status_;
}

}  // namespace conclave::worker
