#include "kernels/cpu/thread_pool.h"

#include <chrono>
#include <utility>

#include <hwy/cache_control.h>

namespace conclave::kernels::cpu {
namespace {

// A few microseconds of work: less is not worth handing to another core.
constexpr int64_t kTaskCost = 1 << 14;

// Longer than the gaps between the operations of a step, and about the price of a sleep and a wake.
constexpr std::chrono::microseconds kSpinTime{100};

// Returns whether `ready` came true in time.
template <typename Ready, typename BetweenBursts>
bool SpinUntil(Ready ready, BetweenBursts between_bursts) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return true;
      hwy::Pause();
    }
    between_bursts();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  for (int helper = 1; helper < threads; ++helper) {
    helpers_.emplace_back([this, helper] {
      for (uint64_t seen = 0; AwaitTasks(seen);) RunUnclaimedTasks(helper);
    });
  }
}

ThreadPool::~ThreadPool() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  tasks_posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::ForEach(int count, int64_t cost_of_each, absl::FunctionRef<void(int)> body) {
  const int per_task = static_cast<int>(kTaskCost / (cost_of_each + 1)) + 1;
  Run(DivideRoundingUp(count, per_task), [&](int task) {
    const int end = std::min(count, (task + 1) * per_task);
    for (int index = task * per_task; index < end; ++index) body(index);
  });
}

void ThreadPool::ForEachTask(int jobs, absl::FunctionRef<JobSize(int)> size,
                             absl::FunctionRef<void(int, int)> body) {
  job_ends_.clear();
  JobSize total;
  for (int job = 0; job < jobs; ++job) {
    const auto [tasks, cost] = size(job);
    total.tasks += tasks;
    total.cost += cost;
    job_ends_.push_back(total.tasks);
  }
  if (total.tasks == 0) return;
  ForEach(total.tasks, total.cost / total.tasks, [&](int task) {
    const int job = static_cast<int>(std::ranges::upper_bound(job_ends_, task) - job_ends_.begin());
    body(job, job == 0 ? task : task - job_ends_[job - 1]);
  });
}

void ThreadPool::Run(int tasks, absl::FunctionRef<void(int)> body) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) body(task);
    return;
  }
  body_ = &body;
  unfinished_ = tasks;
  for (int index = 0, begin = 0; index < threads(); ++index) {
    Share& share = shares_[index];
    share.end = begin + DivideRoundingUp(tasks - begin, threads() - index);
    share.unclaimed.store(share.end - begin, std::memory_order_release);
    begin = share.end;
  }
  ++round_;
  // A sleeper announces itself and then looks for tasks, while this posts tasks and then looks for
  // sleepers, so one of them sees the other. The lock waits out a sleeper between look and sleep.
  if (sleeping_helpers_ > 0) {
    {
      const Lock lock(mutex_);
    }
    tasks_posted_.notify_all();
  }
  RunUnclaimedTasks(0);

  const auto finished = [this] { return unfinished_ == 0; };
  // Yielding here could give away a whole time slice while the step waits.
  if (SpinUntil(finished, [] {})) return;
  Lock lock(mutex_);
  caller_sleeps_ = true;
  tasks_finished_.wait(lock, finished);
  caller_sleeps_ = false;
}

void ThreadPool::RunUnclaimedTasks(int own_share) {
  int finished = 0;
  for (int turn = 0; turn < threads(); ++turn) {
    Share& share = shares_[(own_share + turn) % threads()];
    // Looking first leaves a finished share's cache line with all who read it.
    if (share.unclaimed <= 0) continue;
    for (int claim = share.unclaimed--; claim > 0; claim = share.unclaimed--) {
      (*body_)(share.end - claim);
      ++finished;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished && caller_sleeps_) {
    {
      const Lock lock(mutex_);
    }
    tasks_finished_.notify_one();
  }
}

bool ThreadPool::AwaitTasks(uint64_t& seen) {
  const auto posted = [&] {
    const uint64_t round = round_;
    return std::exchange(seen, round) != round;
  };
  // Yielding lets another rank have the core when there are too few to go round.
  if (SpinUntil(posted, std::this_thread::yield)) return true;
  Lock lock(mutex_);
  ++sleeping_helpers_;
  // Even a wake that comes too late for its tasks returns to spinning, as more will follow.
  if (!stopping_ && !posted()) tasks_posted_.wait(lock);
  --sleeping_helpers_;
  return !stopping_;
}

}  // namespace conclave::kernels::cpu
