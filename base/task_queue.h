#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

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
  std::function<void()> TakeNext();

  const size_t max_threads_;
  const int niceness_;
  mutable std::mutex mutex_;  // guards the fields below
  std::condition_variable changed_;
  std::map<uint64_t, Waiting> by_arrival_;
  std::set<std::pair<size_t, uint64_t>> by_size_;  // with the keys of `by_arrival_`
  uint64_t arrivals_ = 0;
  Turn turn_ = Turn::kSmallest;
  std::vector<std::thread> threads_;
  size_t running_ = 0;
  bool closing_ = false;
};

}  // namespace conclave
