// Keeps one sequence within its grammar and its TokenRules. The work is done on other threads, so
// that a costly grammar delays only its own sequence.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "base/task_queue.h"
#include "conclave/control/control.pb.h"
#include "grammar/cursor.h"

namespace conclave::worker {

// Masks that have proved costly are made apart, so that no ordinary one waits behind them.
struct MaskQueues {
  // The first posts to the second.
  ~MaskQueues() { ordinary.Close(); }

  TaskQueue ordinary{/*max_threads=*/4, /*niceness=*/0};
  TaskQueue costly{/*max_threads=*/4, /*niceness=*/5};
};

struct SharedGrammar {
  grammar::CompiledGrammar compiled;
  // Whether its latest mask was costly. By this, a call's other choices learn from the first.
  std::shared_ptr<std::atomic<bool>> is_costly = std::make_shared<std::atomic<bool>>(false);
};

// It is busy until it has been started, and again after each Advance. Only the stepping thread may
// call anything but Start.
class Guide : public std::enable_shared_from_this<Guide> {
 public:
  // `wake` is called, on any thread, when the guide fails, or becomes ready after ready() was
  // false.
  Guide(const control::Submit& submit, MaskQueues& queues, std::function<void()> wake,
        grammar::Vocabulary vocabulary = nullptr);

  // A guide that has only a reasoning budget is not started, since a guided sequence keeps a GPU
  // from running ahead. It is roused before its output has so many tokens. Others have none.
  std::optional<int> idle_tokens() const { return idle_tokens_; }
  // In place of Start. Does nothing and returns false if the output will never need the guide.
  bool Rouse(std::span<const int32_t> output, std::span<const int32_t> drafts);

  // Replays what earlier attempts generated.
  void Start(const absl::StatusOr<SharedGrammar>& grammar);
  // As GrammarCursor::Advance. The guide must be ready.
  void Advance(std::span<const int32_t> tokens, std::span<const int32_t> drafts);

  // Waits while the guide is busy, but only until a few milliseconds after its work was queued.
  void AwaitBriefly();
  bool ready();
  // An error is final.
  absl::Status status() const;
  // Only while the guide is ready.
  const grammar::GrammarCursor& cursor() const { return *cursor_; }

 private:
  void Queue();
  void Post(TaskQueue& queue);
  void Work(const TaskQueue& queue);
  bool IsCostly() const { return was_costly_ || *grammar_is_costly_; }
  void Finish(const absl::Status& status);

  const grammar::OutputRules rules_;
  std::optional<int> idle_tokens_;
  MaskQueues& queues_;
  const std::function<void()> wake_;

  // While the guide is busy, these belong to the thread that works for it.
  std::optional<grammar::GrammarCursor> cursor_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> drafts_;
  bool was_costly_ = false;
  std::shared_ptr<std::atomic<bool>> grammar_is_costly_;

  mutable Mutex mutex_;
  std::condition_variable finished_;
  std::chrono::steady_clock::time_point awaited_until_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = true;
  bool missed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace conclave::worker
