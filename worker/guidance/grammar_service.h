// Compiles grammars in the background, remembers the recent ones and refusals, and gives out
// guides.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "base/tiered_queue.h"
#include "conclave/control/control.pb.h"
#include "grammar/compiler.h"
#include "grammar/recent_values.h"
#include "worker/guidance/guide.h"

namespace conclave::worker {

// Requests for one grammar share a compile, which stops if all of them are dropped.
class GrammarService {
 public:
  // `vocabulary` is as in control::Welcome, and `wake` as in Guide.
  GrammarService(std::vector<std::string> vocabulary, std::function<void()> wake);
  // Its guides must not be advanced afterwards.
  ~GrammarService() = default;

  // Returns at once. Null for a request that needs no masks.
  std::shared_ptr<Guide> GuideFor(const control::Submit& submit);

 private:
  using Waiters = std::vector<std::weak_ptr<Guide>>;

  // `source` is a key of `compiling_`, and `waiters` its value. As a TieredQueue::Job.
  bool Compile(const std::string& source, const Waiters& waiters,
               const TieredQueue::MustYield& must_yield);
  const grammar::GrammarCompiler& compiler();

  const grammar::Vocabulary vocabulary_;
  const std::function<void()> wake_;
  std::once_flag compiler_made_;
  std::optional<grammar::GrammarCompiler> compiler_;

  Mutex mutex_;
  grammar::RecentValues<absl::StatusOr<SharedGrammar>> compiled_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<std::string, Waiters> compiling_ ABSL_GUARDED_BY(mutex_);

  // These are last, so that their threads end first. A compile posts to the masks' queues.
  MaskQueues mask_queues_;
  TieredQueue compile_queue_;
};

}  // namespace conclave::worker
