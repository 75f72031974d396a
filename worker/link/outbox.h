// Passes messages for the coordinator from the threads that make them to the one that writes them.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <utility>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"

namespace conclave::worker {

// Thread-safe.
class Outbox {
 public:
  void Push(control::WorkerMessage message) {
    const Lock lock(mutex_);
    queued_.push_back(std::move(message));
    changed_.notify_one();
  }

  // Waits for the oldest message. Gives none once the outbox is closed and empty.
  std::optional<control::WorkerMessage> Pop() {
    Lock lock(mutex_);
    changed_.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return closed_ || !queued_.empty(); });
    if (queued_.empty()) return std::nullopt;
    control::WorkerMessage oldest = std::move(queued_.front());
    queued_.pop_front();
    return oldest;
  }

  void Close() {
    const Lock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<control::WorkerMessage> queued_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace conclave::worker
