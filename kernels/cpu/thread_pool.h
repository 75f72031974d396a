#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <thread>
#include <vector>

#include <absl/functional/function_ref.h>

#include "base/arithmetic.h"
#include "base/mutex.h"

namespace conclave::kernels::cpu {

// Runs tasks on the caller and on helper threads, which spin briefly between calls and then sleep.
// A call waits only for tasks that have begun, never for a helper to turn up, so having more
// threads than cores costs little. One thread at a time may call, and not from inside a task.
//
// Each thread starts on its own share of consecutive tasks, so that it reads memory in long runs,
// and then takes from the others' shares.
//
// A cost is a rough count of the values that are read. Cheap calls stay on the caller.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(index) for each index below `count`.
  void ForEach(int count, int64_t cost_of_each, absl::FunctionRef<void(int)> body);

  struct JobSize {
    int tasks = 0;
    int64_t cost = 0;  // of all the tasks together
  };
  // Calls body(job, task) for each task of each job, all in one parallel phase.
  void ForEachTask(int jobs, absl::FunctionRef<JobSize(int)> size,
                   absl::FunctionRef<void(int, int)> body);

 private:
  // The tasks from `end - unclaimed` to `end`. Failed claims take `unclaimed` below zero.
  struct alignas(64) Share {
    std::atomic<int> unclaimed = 0;
    int end = 0;
  };

  void Run(int tasks, absl::FunctionRef<void(int)> body);
  void RunUnclaimedTasks(int own_share);
  // Waits for a round other than `seen`, and updates it. Returns false when the pool is being
  // destroyed.
  bool AwaitTasks(uint64_t& seen);

  // Written while no task is running, and read only by a thread that has claimed one.
  const absl::FunctionRef<void(int)>* body_ = nullptr;
  std::vector<Share> shares_;
  std::vector<int> job_ends_;

  // Helpers spin on it, so it has a cache line to itself.
  alignas(64) std::atomic<uint64_t> round_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;

  // These two change only under `mutex_`.
  alignas(64) std::atomic<int> sleeping_helpers_ = 0;
  std::atomic<bool> caller_sleeps_ = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  Mutex mutex_;
  std::condition_variable tasks_posted_;
  std::condition_variable tasks_finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace conclave::kernels::cpu
