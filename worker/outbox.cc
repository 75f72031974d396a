#include "worker/outbox.h"

namespace conclave {
namespace {

// The backlog of a coordinator that was held up is not kept.
constexpr size_t kMostSpareMessages = 4;

}  // namespace

void Outbox::Push(absl::FunctionRef<void(control::WorkerMessage&)> fill) {
  {
    const std::lock_guard lock(mutex_);
    if (spare_.empty()) spare_.emplace_front();
    queued_.splice(queued_.end(), spare_, spare_.begin());
    fill(queued_.back().Renew());
  }
  changed_.notify_one();
}

bool Outbox::WriteNext(absl::FunctionRef<void(const control::WorkerMessage&)> write) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !queued_.empty(); });
  if (queued_.empty()) return false;
  Messages taken;
  taken.splice(taken.begin(), queued_, queued_.begin());
  lock.unlock();
  write(taken.front().get());
  lock.lock();
  if (spare_.size() < kMostSpareMessages) spare_.splice(spare_.begin(), taken);
  return true;
}

void Outbox::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_one();
}

}  // namespace conclave
