#include "base/task_queue.h"

#include <sys/resource.h>
#include <unistd.h>

#include <system_error>

namespace conclave {

void TaskQueue::Post(size_t size, std::function<void()> task) {
  const Lock lock(mutex_);
  by_size_.emplace(size, arrivals_);
  by_arrival_.emplace(arrivals_++, Waiting{size, std::move(task)});
  if (closing_) return;
  changed_.notify_one();
  if (running_ + by_arrival_.size() <= threads_.size() || threads_.size() == max_threads_) return;
  try {
    threads_.emplace_back([this] { Work(); });
  } catch (const std::system_error&) {
    // Under a limit on threads or memory, those that there are do the work.
    if (threads_.empty()) throw;
  }
}

bool TaskQueue::crowded() const {
  const Lock lock(mutex_);
  return running_ + by_arrival_.size() > threads_.size();
}

void TaskQueue::Close() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

std::function<void()> TaskQueue::TakeNext() {
  uint64_t arrival = 0;
  switch (turn_) {
    case Turn::kSmallest:
      arrival = by_size_.begin()->second;
      turn_ = Turn::kNewest;
      break;
    case Turn::kNewest:
      arrival = by_arrival_.rbegin()->first;
      turn_ = Turn::kOldest;
      break;
    case Turn::kOldest:
      arrival = by_arrival_.begin()->first;
      turn_ = Turn::kSmallest;
      break;
  }
  auto taken = by_arrival_.extract(arrival);
  by_size_.erase({taken.mapped().size, arrival});
  return std::move(taken.mapped().task);
}

void TaskQueue::Work() {
  setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, gettid()) + niceness_);
  Lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return closing_ || !by_arrival_.empty();
    });
    if (closing_) return;
    std::function<void()> task = TakeNext();
    ++running_;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --running_;
  }
}

}  // namespace conclave
