#include <map>
#include <memory>
#include <new>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "frontend/api/request_work.h"
#include "net/rpc/message_meter.h"
#include "net/uploads.h"
#include "tests/status_expectations.h"

namespace conclave::frontend {
namespace {

using namespace std::string_literals;

constexpr size_t kMib = 1 << 20;

class RequestWorkTest : public testing::Test {
 protected:
  // What the loop was told, once the work has been released.
  std::optional<absl::StatusOr<int>> Run(const std::function<int()>& work) {
    std::optional<absl::StatusOr<int>> told;
    MemoryCharge input(budget_);
    input.Set(kMib);
    std::shared_ptr<net::EventLoop> running(&loop_, [](net::EventLoop* loop) { loop->Stop(); });
    WorkOffLoop<int>(
        loop_, std::move(input), {.abandoned = caller_.get_token()},
        [work, running = std::move(running)] { return work(); },
        [&](absl::StatusOr<int> result) { told = std::move(result); });
    loop_.Run();
    EXPECT_EQ(budget_.used(), 0);
    return told;
  }

  MemoryBudget budget_{16 * kMib};
  std::stop_source caller_;
  net::EventLoop loop_;
};

TEST_F(RequestWorkTest, ItsInputCountsWhileItRuns) {
  EXPECT_EQ(Run([&] { return static_cast<int>(budget_.used()); }).value().value(), kMib);
}

TEST_F(RequestWorkTest, WorkCannotHideARefusal) {
  const auto told = Run([] { return MemoryCharge::ForThisThread().Take(16 * kMib).ok() ? 1 : 2; });
  EXPECT_TRUE(FailsWith(told.value(), "--request-memory-mib"));
}

TEST_F(RequestWorkTest, AnAllocationThatFailsEndsOnlyItsRequest) {
  EXPECT_TRUE(absl::IsResourceExhausted(Run([]() -> int { throw std::bad_alloc(); })->status()));
}

TEST_F(RequestWorkTest, AbandonedWorkIsSkipped) {
  caller_.request_stop();
  int runs = 0;
  EXPECT_FALSE(Run([&] { return ++runs; }).has_value());
  EXPECT_EQ(runs, 0);
}

TEST_F(RequestWorkTest, ACallerThatLeavesDuringItsWorkIsNotAnswered) {
  EXPECT_FALSE(Run([&] { return caller_.request_stop() ? 1 : 0; }).has_value());
}

class UploadsTest : public testing::Test {
 protected:
  absl::Status Grow(int name, size_t bytes) {
    const auto refuse = [this, name](const absl::Status& /*why*/) {
      refused_.push_back(name);
      open_.erase(name);
    };
    absl::Status room = open_.try_emplace(name, port_, refuse).first->second.GrowTo(bytes);
    port_->MakeRoom();
    return room;
  }

  MemoryBudget budget_{64 * kMib};
  std::shared_ptr<net::Uploads> port_ = std::make_shared<net::Uploads>(budget_);
  std::map<int, net::Upload> open_;
  std::vector<int> refused_;
};

TEST_F(UploadsTest, TheOldestMakesRoom) {
  EXPECT_TRUE(IsOk(Grow(1, 3 * kMib)));
  EXPECT_TRUE(IsOk(Grow(8, 4 * kMib)));
  EXPECT_TRUE(IsOk(Grow(9, 10 * kMib)));
  EXPECT_EQ(refused_, std::vector{1});
  EXPECT_EQ(budget_.used(), 14 * kMib);
}

TEST_F(UploadsTest, ASmallOneIsNotEndedToMakeRoomForLargeOnes) {
  EXPECT_TRUE(IsOk(Grow(0, 100'000)));
  for (const int name : {1, 2, 3}) EXPECT_TRUE(IsOk(Grow(name, 9 * kMib)));
  EXPECT_EQ(refused_, (std::vector{1, 2}));
}

TEST_F(UploadsTest, ManySmallOnesGiveWayToo) {
  for (int name = 0; name < 8; ++name) EXPECT_TRUE(IsOk(Grow(name, kMib / 4)));
  EXPECT_TRUE(IsOk(Grow(8, 14 * kMib + 1)));
  EXPECT_EQ(refused_, std::vector{0});
}

TEST_F(UploadsTest, TheLargestRequestFitsWithItsBuffersBesideSparedOnes) {
  EXPECT_EQ(port_->largest_request().bytes, 16 * kMib);
  EXPECT_TRUE(IsOk(Grow(0, 100'000)));
  EXPECT_TRUE(IsOk(Grow(1, 16 * kMib + 100'000)));
  EXPECT_TRUE(refused_.empty());
}

TEST_F(UploadsTest, TheyGiveWayWhenSmallRequestsRunShort) {
  EXPECT_TRUE(IsOk(Grow(0, 10 * kMib)));
  MemoryCharge running(budget_);
  running.Set(51 * kMib);
  EXPECT_TRUE(IsOk(Grow(1, 1000)));
  EXPECT_EQ(refused_, std::vector{0});
}

TEST(MessageMeterTest, FollowsMessagesHoweverTheyAreCut) {
  net::MessageMeter meter({3}, /*takes_many=*/true);
  std::string arriving;
  for (const char byte : "\0\0\0\0\3abc\0\0\0\0\0\0\0\0\0\1d"s) {
    EXPECT_TRUE(IsOk(meter.Take({&byte, 1})));
    arriving += std::to_string(meter.arriving_bytes());
  }
  EXPECT_EQ(arriving, "0000567000000000050");
  EXPECT_TRUE(FailsWith(meter.Take("\0\0\0\0\4"s), "over 3 B"));
}

TEST(MessageMeterTest, RefusesASecondMessageWhereOneIsTaken) {
  EXPECT_TRUE(FailsWith(net::MessageMeter({3}, /*takes_many=*/false).Take("\0\0\0\0\1a\0"s),
                        "one message"));
}

TEST(MessageMeterTest, ACompressedMessageIsAsLargeAsItInflatesTo) {
  // Python's zlib.compress(bytes(100)).
  const std::string message = "\1\0\0\0\x0C\x78\x9C\x63\x60\xA0\x3D\x00\x00\x00\x64\x00\x01"s;
  EXPECT_TRUE(IsOk(net::MessageMeter({100}, /*takes_many=*/false).Take(message)));
  EXPECT_TRUE(FailsWith(net::MessageMeter({99}, /*takes_many=*/false).Take(message), "over 99 B"));
}

}  // namespace
}  // namespace conclave::frontend
