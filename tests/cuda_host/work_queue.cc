#include "tests/cuda_host/work_queue.h"

#include "tests/cuda_host/hangs.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/tally.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {

WorkQueue::WorkQueue() : thread_([this] { Serve(); }) {}

WorkQueue::~WorkQueue() {
  Wait(end());
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void WorkQueue::Push(Work work) {
  const std::chrono::milliseconds delay(Setting("CONCLAVE_CUDA_HOST_DELAY_MS", 100));
  const std::lock_guard lock(mutex_);
  entries_.push_back({std::move(work), Clock::now() + delay});
  ++pushed_;
  if (entries_.size() == 1) wake_.notify_one();
}

uint64_t WorkQueue::end() {
  const std::lock_guard lock(mutex_);
  return pushed_;
}

bool WorkQueue::Poll(uint64_t position) {
  std::unique_lock lock(mutex_);
  if (released_ < position) {
    released_ = position;
    wake_.notify_one();
    return false;
  }
  // A caller that spins would otherwise take a core from the kernels.
  return progress_.wait_for(lock, std::chrono::milliseconds(1),
                            [&] { return finished_ >= position; });
}

void WorkQueue::Wait(uint64_t position) {
  std::unique_lock lock(mutex_);
  released_ = std::max(released_, position);
  wake_.notify_one();
  progress_.wait(lock, [&] { return finished_ >= position; });
}

void WorkQueue::Serve() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    if (finished_ < released_) {
      RunReleased(lock);
    } else if (entries_.empty()) {
      wake_.wait(lock);
    } else if (const auto start = entries_.front().starts_unasked; Clock::now() < start) {
      wake_.wait_until(lock, start);
    } else {
      released_ = pushed_;
    }
  }
}

// Returns with the lock held and device memory closed, so no waiter finds it open.
void WorkQueue::RunReleased(std::unique_lock<std::mutex>& lock) {
  const DeviceAccess access;
  while (finished_ < released_) {
    Work work = std::move(entries_.front().work);
    entries_.pop_front();
    lock.unlock();
    StopIfCardHangs();
    StreamTime() += std::chrono::microseconds(1);
    work();
    work = nullptr;
    lock.lock();
    ++finished_;
    progress_.notify_all();
  }
}

}  // namespace conclave::kernels::cuda_host
