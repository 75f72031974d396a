#include "net/event_loop.h"

#include <atomic>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "base/task_queue.h"
#include "net/detour.h"
#include "text/chat/chat_template.h"

namespace conclave::net {
namespace {

using MustYield = TieredQueue::MustYield;

constexpr int kMoreThanTheThreads = 40;

// A test whose work were held up by the backlog would never end.
class EventLoopTest : public testing::Test {
 protected:
  // The loop stops when all of the work has been answered.
  void Offload(EventLoop::Terms terms, const std::function<void()>& work) {
    ++open_;
    const auto answer = [this] {
      if (--open_ == 0) loop_.Stop();
    };
    loop_.Offload([work, answer] { return work(), answer; }, std::move(terms));
  }

  // As a conversion that is over its allowances, and goes on until `released_`.
  Detour::Result SlowErrand(const MustYield& must_yield) {
    ++slow_starts_;
    slow_starts_.notify_all();
    while (!released_) {
      if (must_yield(std::chrono::hours(1))) return absl::CancelledError();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return "slow";
  }

  void OffloadSlowErrand(const std::stop_token& abandoned = {}) {
    Offload({100, EventLoop::Lane::kSlow, abandoned}, [this] {
      const Detour::Result result = Detour::Take(10, [this](auto& ask) { return SlowErrand(ask); });
      slow_results_ += result.ok() && *result == "slow" ? 1 : 0;
    });
  }

  int open_ = 0;
  std::atomic<bool> released_ = false;
  std::atomic<int> slow_starts_ = 0;
  std::atomic<int> slow_results_ = 0;
  EventLoop loop_;
};

TEST_F(EventLoopTest, SmallWorkPassesSmallWorkWhoseTemplateIsSlow) {
  const auto slow =
      text::ChatTemplate::Compile("{% for i in range(90000) %}{{ i + i }}{% endfor %}");
  constexpr int kSlow = 12;
  std::atomic<int> rendered = 0;
  std::latch started(kSlow);
  for (int i = 0; i < kSlow; ++i) {
    Offload({100}, [&, first = std::make_shared<bool>(true)] {
      if (std::exchange(*first, false)) started.count_down();
      if (!(*slow)->Render(OrderedJson::object()).ok()) return;
      released_.wait(false);  // as if it had gone on for much longer
      ++rendered;
    });
  }
  started.wait();
  Offload({500}, [&] {
    released_ = true;
    released_.notify_all();
  });
  loop_.Run();
  EXPECT_EQ(rendered, kSlow);
}

TEST_F(EventLoopTest, SmallWorkPassesBacklogsOfAllLargerSizes) {
  std::atomic<int> finished = 0;
  for (const size_t bytes : {60 << 10, 1 << 20, 30 << 20}) {
    for (int i = 0; i < kMoreThanTheThreads; ++i) {
      Offload({bytes}, [&] {
        released_.wait(false);
        ++finished;
      });
    }
  }
  Offload({500}, [&] {
    EXPECT_EQ(finished, 0);
    released_ = true;
    released_.notify_all();
  });
  loop_.Run();
  EXPECT_EQ(finished, 3 * kMoreThanTheThreads);
}

TEST_F(EventLoopTest, AQuickErrandPassesABacklogOfSlowOnes) {
  for (int i = 0; i < kMoreThanTheThreads; ++i) OffloadSlowErrand();
  Offload({100, EventLoop::Lane::kSlow}, [&] {
    const Detour::Result result = Detour::Take(20, [](const MustYield&) { return "quick"; });
    if (!result.ok()) return;
    EXPECT_EQ(*result, "quick");
    EXPECT_EQ(slow_results_, 0);
    released_ = true;
  });
  loop_.Run();
  EXPECT_EQ(slow_results_, kMoreThanTheThreads);
}

TEST_F(EventLoopTest, AnErrandIsNotRestartedWhileNoOtherWaits) {
  OffloadSlowErrand();
  slow_starts_.wait(0);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  released_ = true;
  loop_.Run();
  EXPECT_EQ(slow_starts_, 1);
  EXPECT_EQ(slow_results_, 1);
}

TEST_F(EventLoopTest, ErrandsEndWhenTheirCallerLeaves) {
  std::stop_source caller;
  for (int i = 0; i < kMoreThanTheThreads; ++i) OffloadSlowErrand(caller.get_token());
  slow_starts_.wait(0);
  caller.request_stop();
  loop_.Run();
  EXPECT_EQ(slow_results_, 0);
}

TEST_F(EventLoopTest, ErrandsEndWhenTheLoopStops) {
  OffloadSlowErrand();
  slow_starts_.wait(0);
  loop_.Stop();
  loop_.Run();
  EXPECT_EQ(slow_results_, 0);
}

TEST(TaskQueueTest, TakesTheSmallestTheNewestAndTheOldestByTurns) {
  std::latch started(1);
  std::latch posted(1);
  std::latch finished(6);
  std::vector<size_t> order;
  TaskQueue queue(/*max_threads=*/1, /*niceness=*/0);
  queue.Post(0, [&] {
    started.count_down();
    posted.wait();
  });
  started.wait();
  EXPECT_FALSE(queue.crowded());
  for (const size_t size : {90, 50, 10, 20, 70, 60}) {
    queue.Post(size, [&, size] {
      order.push_back(size);
      finished.count_down();
    });
  }
  EXPECT_TRUE(queue.crowded());
  posted.count_down();
  finished.wait();
  EXPECT_EQ(order, (std::vector<size_t>{60, 90, 10, 70, 50, 20}));
}

}  // namespace
}  // namespace conclave::net
