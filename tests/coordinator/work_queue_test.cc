#include "coordinator/work_queue.h"

#include <atomic>
#include <latch>
#include <memory>

#include <gtest/gtest.h>

namespace conclave {
namespace {

constexpr size_t kLarge = WorkQueue::kBudgetBytes / 8;

// No work starts before Drain.
class WorkQueueTest : public testing::Test {
 protected:
  WorkQueueTest() {
    constexpr int kMoreThanTheThreads = 64;
    for (int i = 0; i < kMoreThanTheThreads; ++i) {
      const auto block = [this] {
        gate_.wait();
        return [] {};
      };
      for (const size_t bytes : {size_t{0}, kLarge}) loop_.Offload(block, {.bytes = bytes});
    }
  }

  absl::Status Submit(size_t bytes, const std::stop_token& abandoned = {}) {
    return queue_.Submit(bytes, abandoned, [this, keep_running = keep_running_] {
      gate_.wait();
      ++worked_;
      return [this] { ++answered_; };
    });
  }

  int Fill(size_t bytes, const std::stop_token& abandoned = {}) {
    int admitted = 0;
    while (admitted < 100'000 && Submit(bytes, abandoned).ok()) ++admitted;
    return admitted;
  }

  // Returns when all of the work has been released.
  void Drain() {
    keep_running_.reset();
    gate_.count_down();
    loop_.Run();
  }

  std::latch gate_{1};
  std::atomic<int> worked_ = 0;
  int answered_ = 0;
  EventLoop loop_;
  WorkQueue queue_{loop_};
  std::shared_ptr<EventLoop> keep_running_{&loop_, [](EventLoop* loop) { loop->Stop(); }};
};

TEST_F(WorkQueueTest, WorkCountsUntilItHasRun) {
  EXPECT_EQ(Fill(kLarge), 8);
  EXPECT_EQ(Submit(kLarge).code(), absl::StatusCode::kResourceExhausted);
  Drain();
  EXPECT_EQ(worked_, 8);
  EXPECT_EQ(answered_, 8);
  EXPECT_EQ(Fill(kLarge), 8);
}

TEST_F(WorkQueueTest, AbandonedWorkCountsUntilItsTurnAndIsSkipped) {
  std::stop_source caller;
  EXPECT_EQ(Fill(kLarge, caller.get_token()), 8);
  caller.request_stop();
  EXPECT_FALSE(Submit(kLarge).ok());
  EXPECT_TRUE(Submit(1).ok());
  Drain();
  EXPECT_EQ(worked_, 1);
  EXPECT_EQ(answered_, 1);
  EXPECT_EQ(Fill(kLarge), 8);
}

TEST_F(WorkQueueTest, EmptyRequestsAreLimitedToo) {
  EXPECT_EQ(Fill(0), 65'536);
  EXPECT_TRUE(Submit(kLarge).ok());
  Drain();
}

TEST_F(WorkQueueTest, ACallerThatLeavesDuringItsWorkIsNotAnswered) {
  std::stop_source caller;
  const auto leave = [&] {
    caller.request_stop();
    return [this] { ++answered_; };
  };
  EXPECT_TRUE(
      queue_
          .Submit(1, caller.get_token(), [leave, keep_running = keep_running_] { return leave(); })
          .ok());
  Drain();
  EXPECT_TRUE(caller.stop_requested());
  EXPECT_EQ(answered_, 0);
}

}  // namespace
}  // namespace conclave
