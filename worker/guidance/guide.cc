#include "worker/guidance/guide.h"

#include <utility>

#include "base/status.h"

namespace conclave {
namespace {

// Long enough for a full batch of ordinary masks. A later one sits out a step instead.
constexpr std::chrono::milliseconds kPatience{5};

OutputRules RulesOf(const control::Decoding& decoding) {
  const control::Grammar& grammar = decoding.grammar();
  return {.begins_after = {grammar.begins_after().begin(), grammar.begins_after().end()},
          .end_tokens = {grammar.end_tokens().begin(), grammar.end_tokens().end()},
          .stop_tokens = {decoding.stop_tokens().begin(), decoding.stop_tokens().end()},
          .min_tokens = decoding.min_tokens()};
}

}  // namespace

Guide::Guide(const control::Submit& submit, TaskQueue& queue, std::function<void()> wake)
    : rules_(RulesOf(submit.decoding())),
      queue_(queue),
      wake_(std::move(wake)),
      tokens_(submit.tokens().begin() + submit.prompt_length(), submit.tokens().end()) {}

void Guide::Start(const absl::StatusOr<CompiledGrammar>& grammar) {
  if (!grammar.ok()) return Finish(grammar.status());
  cursor_.emplace(*grammar, rules_);
  Queue();
}

void Guide::Advance(std::span<const int32_t> tokens, std::span<const int32_t> drafts) {
  tokens_.assign(tokens.begin(), tokens.end());
  drafts_.assign(drafts.begin(), drafts.end());
  Queue();
}

void Guide::Queue() {
  {
    const std::lock_guard lock(mutex_);
    busy_ = true;
    awaited_until_ = std::chrono::steady_clock::now() + kPatience;
  }
  queue_.Post(0, [weak = weak_from_this()] {
    if (const std::shared_ptr<Guide> guide = weak.lock()) {
      guide->Finish(guide->cursor_->Advance(guide->tokens_, guide->drafts_));
    }
  });
}

void Guide::Finish(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  busy_ = false;
  status_ = WithContext(status, "the output's grammar cannot be followed");
  const bool missed = std::exchange(missed_, false);
  lock.unlock();
  finished_.notify_one();
  if (missed || !status.ok()) wake_();
}

void Guide::AwaitBriefly() {
  std::unique_lock lock(mutex_);
  finished_.wait_until(lock, awaited_until_, [&] { return !busy_; });
}

bool Guide::ready() {
  const std::lock_guard lock(mutex_);
  missed_ = busy_;
  return !busy_ && status_.ok();
}

absl::Status Guide::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

}  // namespace conclave
