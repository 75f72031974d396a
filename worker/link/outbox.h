// Passes messages for the coordinator from the threads that make them to the one that writes them.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "conclave/control/control.pb.h"

namespace conclave::worker {

// Thread-safe.
class Outbox {
 public:
  void Push(control::WorkerMessage message) {
    const std::lock_guard lock(mutex_);
    queued_.push_back(std::move(message));
    changed_.notify_one();
  }

  // Waits for the oldest message. Gives none once the outbox is closed and empty.
  std::optional<control::WorkerMessage> Pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !queued_.empty(); });
    if (queued_.empty()) return std::nullopt;
    control::WorkerMessage oldest = std::move(queued_.front());
    queued_.pop_front();
    return oldest;
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

 private:
  std::mutex mutex_;  // guards every field
  std::condition_variable changed_;
  std::deque<control::WorkerMessage> queued_;
  bool closed_ = false;
};

}  // namespace conclave::worker
