#include "kernels/cpu/thread_pool.h"

#include <chrono>
#include <latch>

#include <gtest/gtest.h>

namespace conclave::kernels::cpu {
namespace {

constexpr int64_t kCostly = 1 << 20;

TEST(ThreadPool, RunsEachIndexOnceAcrossSpinsAndSleeps) {
  for (const int threads : {1, 2, 9}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 3000; ++round) {
      if (round % 10 == 0) std::this_thread::sleep_for(std::chrono::microseconds(round / 15));
      std::vector<int> calls(round % 23);
      pool.ForEach(round % 23, round % 2 == 0 ? kCostly : 5000, [&](int index) { ++calls[index]; });
      ASSERT_EQ(calls, std::vector<int>(calls.size(), 1));
    }
  }
}

// Each task waits for all the others, so a lost wake-up hangs.
TEST(ThreadPool, WakesEveryHelperAndWaitsForTheSlowest) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 50; ++round) {
    const std::chrono::microseconds pause(10 * round);
    std::this_thread::sleep_for(pause);
    std::latch together(kThreads);
    std::atomic<int> finished = 0;
    pool.ForEach(kThreads, kCostly, [&](int) {
      together.arrive_and_wait();
      if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(pause);
      ++finished;
    });
    ASSERT_EQ(finished, kThreads);
  }
}

TEST(ThreadPool, KeepsCheapWorkOnTheCaller) {
  ThreadPool pool(3);
  const std::thread::id caller = std::this_thread::get_id();
  pool.ForEach(20, 10, [&](int) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    EXPECT_EQ(std::this_thread::get_id(), caller);
  });
}

TEST(ThreadPool, NumbersTheTasksWithinEachJob) {
  ThreadPool pool(3);
  std::vector<std::vector<int>> calls{{}, {0, 0, 0}, {}, {}, {0}, {}};
  pool.ForEachTask(
      static_cast<int>(calls.size()),
      [&](int job) { return ThreadPool::JobSize{static_cast<int>(calls[job].size()), kCostly}; },
      [&](int job, int task) { ++calls.at(job).at(task); });
  EXPECT_EQ(calls, (std::vector<std::vector<int>>{{}, {1, 1, 1}, {}, {}, {1}, {}}));
}

}  // namespace
}  // namespace conclave::kernels::cpu
