#include "worker/link/outbox.h"

namespace conclave::worker {
namespace {

// The backlog of a coordinator that was held up is not kept.
constexpr size_t kMostSpareMessages = 4;

}  // namespace

void Outbox::Push(absl::FunctionRef<void(control::WorkerMessage&)> fill) {
  Messages taken;
  std::unique_lock lock(mutex_);
  if (!spare_.empty()) taken.splice(taken.begin(), spare_, spare_.begin());
  // A large heartbeat takes long to copy, and a step's report must not wait for that.
  lock.unlock();
  if (taken.empty()) taken.emplace_front();
  fill(taken.front().Renew());
  lock.lock();
  queued_.splice(queued_.end(), taken);
  changed_.notify_one();
}

bool Outbox::WriteNext(absl::FunctionRef<void(const control::WorkerMessage&)> write) {
  Messages taken;  // if it is not kept, it is freed after the lock is released
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !queued_.empty(); });
  if (queued_.empty()) return false;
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

}  // namespace conclave::worker
