#include "worker/guidance/grammar_service.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "grammar/work_limit.h"

namespace conclave::worker {
namespace {

constexpr size_t kCachedBytes = 512 << 20;
// A step waits for masks, but never for a compile.
constexpr int kCompileNiceness = 5;

}  // namespace

GrammarService::GrammarService(std::vector<std::string> vocabulary, std::function<void()> wake)
    : vocabulary_(std::make_shared<const std::vector<std::string>>(std::move(vocabulary))),
      wake_(std::move(wake)),
      compiled_(kCachedBytes),
      compile_queue_({{2, kCompileNiceness, std::chrono::milliseconds(100)},
                      {1, kCompileNiceness, std::chrono::seconds(1)},
                      {1, kCompileNiceness}}) {}

std::shared_ptr<Guide> GrammarService::GuideFor(const control::Submit& submit) {
  const control::Decoding& decoding = submit.decoding();
  if (!decoding.has_grammar() && !decoding.has_reasoning_budget() &&
      decoding.allowed_tokens().empty() && decoding.banned_runs().empty()) {
    return nullptr;
  }
  auto guide = std::make_shared<Guide>(submit, mask_queues_, wake_, vocabulary_);
  if (!decoding.has_grammar()) {
    if (!guide->idle_tokens()) guide->Start(SharedGrammar());
    return guide;
  }
  const std::string& source = decoding.grammar().source();
  const Lock lock(mutex_);
  if (const auto grammar = compiled_.Find(source)) {
    guide->Start(*grammar);
    return guide;
  }
  const auto [entry, is_new] = compiling_.try_emplace(source);
  entry->second.push_back(guide);
  if (!is_new) return guide;
  compile_queue_.Post(source.size(), [this, job = &*entry](const auto& must_yield) {
    return Compile(job->first, job->second, must_yield);
  });
  return guide;
}

bool GrammarService::Compile(const std::string& source, const Waiters& waiters,
                             const TieredQueue::MustYield& must_yield) {
  const auto is_unwanted = [&] {
    return std::ranges::all_of(waiters, &std::weak_ptr<Guide>::expired);
  };
  const grammar::GrammarCompiler& ready_compiler = compiler();
  const std::chrono::nanoseconds start = grammar::ProcessorTimeOfThread();
  const auto must_stop = [&] {
    if (must_yield(grammar::ProcessorTimeOfThread() - start)) return true;
    const Lock lock(mutex_);
    return is_unwanted();
  };
  const absl::StatusOr<grammar::CompiledGrammar> compiled =
      must_stop() ? absl::CancelledError() : ready_compiler.Compile(source, must_stop);

  Lock lock(mutex_);
  if (absl::IsCancelled(compiled.status())) {
    // It had to yield, or a request arrived just after it was given up.
    if (!is_unwanted()) return false;
    compiling_.erase(compiling_.find(source));
    return true;
  }
  const absl::StatusOr<SharedGrammar> grammar =
      compiled.ok() ? absl::StatusOr<SharedGrammar>(SharedGrammar{*compiled}) : compiled.status();
  compiled_.Add(source, grammar, compiled.ok() ? compiled->bytes : 0);
  const auto done = compiling_.extract(source);
  lock.unlock();
  for (const std::weak_ptr<Guide>& waiter : done.mapped()) {
    if (const std::shared_ptr<Guide> guide = waiter.lock()) guide->Start(grammar);
  }
  return true;
}

const grammar::GrammarCompiler& GrammarService::compiler() {
  std::call_once(compiler_made_, [&] { compiler_.emplace(*vocabulary_); });
  return *compiler_;
}

}  // namespace conclave::worker
