#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>

#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {

// Runs a stream's work in order on one thread. A position is a count of pieces of work from the
// start. Thread-safe.
class WorkQueue {
 public:
  WorkQueue();
  // Finishes the work first.
  ~WorkQueue();

  void Push(Work work);
  // The position after everything pushed so far.
  uint64_t end();

  // Lets the work before `position` start, and says whether it is done. The call that first lets it
  // start says no.
  bool Poll(uint64_t position);
  void Wait(uint64_t position);

 private:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    Work work;
    Clock::time_point starts_unasked;
  };

  void Serve();
  void RunReleased(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable progress_;
  std::deque<Entry> entries_;
  // finished_ <= released_ <= pushed_
  uint64_t finished_ = 0;
  uint64_t released_ = 0;
  uint64_t pushed_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace conclave::kernels::cuda_host
