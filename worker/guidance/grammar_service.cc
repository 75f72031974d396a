#include "worker/guidance/grammar_service.h"

#include <algorithm>
#include <utility>

namespace conclave {
namespace {

constexpr size_t kCachedBytes = 512 << 20;
constexpr size_t kMaskThreads = 4;
constexpr size_t kCompileThreads = 2;
// A step waits for masks, but never for a compile.
constexpr int kCompileNiceness = 5;

}  // namespace

GrammarService::GrammarService(std::vector<std::string> vocabulary, std::function<void()> wake)
    : vocabulary_(std::move(vocabulary)),
      wake_(std::move(wake)),
      compiled_(kCachedBytes),
      mask_queue_(kMaskThreads, /*niceness=*/0),
      compile_queue_(kCompileThreads, kCompileNiceness) {}

std::shared_ptr<Guide> GrammarService::GuideFor(const control::Submit& submit) {
  if (!submit.decoding().has_grammar()) return nullptr;
  const std::string& source = submit.decoding().grammar().source();
  auto guide = std::make_shared<Guide>(submit, mask_queue_, wake_);
  const std::lock_guard lock(mutex_);
  if (const std::optional<CompiledGrammar> grammar = compiled_.Find(source)) {
    guide->Start(*grammar);
    return guide;
  }
  const auto [entry, is_new] = compiling_.try_emplace(source);
  entry->second.push_back(guide);
  if (is_new)
    compile_queue_.Post(source.size(), [this, job = &*entry] { Compile(job->first, job->second); });
  return guide;
}

void GrammarService::Compile(const std::string& source, const Waiters& waiters) {
  const auto wanted = [&] {
    return !closing_ && !std::ranges::all_of(waiters, &std::weak_ptr<Guide>::expired);
  };
  absl::StatusOr<CompiledGrammar> grammar = absl::CancelledError();
  std::unique_lock lock(mutex_);
  // A request may arrive just after the compile was given up.
  while (absl::IsCancelled(grammar.status()) && wanted()) {
    lock.unlock();
    grammar = compiler().Compile(source, [&] {
      const std::lock_guard inner(mutex_);
      return !wanted();
    });
    lock.lock();
  }
  if (grammar.ok()) compiled_.Add(source, *grammar, grammar->bytes);
  const auto done = compiling_.extract(source);
  lock.unlock();
  for (const std::weak_ptr<Guide>& waiter : done.mapped()) {
    if (const std::shared_ptr<Guide> guide = waiter.lock()) guide->Start(grammar);
  }
}

const GrammarCompiler& GrammarService::compiler() {
  std::call_once(compiler_made_, [&] { compiler_.emplace(std::exchange(vocabulary_, {})); });
  return *compiler_;
}

}  // namespace conclave
