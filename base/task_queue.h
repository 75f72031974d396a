#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace conclave {

// Runs tasks on threads that it starts when it first needs them. Of those that wait it takes the
// smallest, the newest and the oldest by turns. So a backlog holds up neither a small task nor one
// that comes after it, and every task is run in the end. Thread-safe.
class TaskQueue {
 public:
  // `niceness` is added to each thread's.
  TaskQueue(size_t max_threads, int niceness) : max_threads_(max_threads), niceness_(niceness) {}
  // Closes the queue, and drops the tasks that wait.
  ~TaskQueue() { Close(); }

  // `size` is in any unit that all of the queue's tasks share.
  void Post(size_t size, std::function<void()> task);
  // Whether a task waits because all the threads are busy.
  bool crowded() const;
  // Waits for the running tasks, and starts no others. Not for two threads at once.
  void Close();

 private:
  enum class Turn : uint8_t { kSmallest, kNewest, kOldest };
  struct Waiting {
    size_t size;
    std::function<void()> task;
  };

  void Work();
  std::function<void()> TakeNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t max_threads_;
  const int niceness_;
  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, Waiting> by_arrival_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<size_t, uint64_t>> by_size_
      ABSL_GUARDED_BY(mutex_);  // with the keys of `by_arrival_`
  uint64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  Turn turn_ ABSL_GUARDED_BY(mutex_) = Turn::kSmallest;
  // It grows under the lock, until `closing_`. Close then joins them without it.
  std::vector<std::thread> threads_;
  size_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace conclave
