#include "base/memory_budget.h"

#include <thread>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

namespace conclave {
namespace {

constexpr size_t kKib = 1 << 10;
constexpr size_t kMib = 1 << 20;

class MemoryBudgetTest : public testing::Test {
 protected:
  // Admits requests of one size for as long as they fit.
  int Fill(size_t bytes) {
    int count = 0;
    while (open_.emplace_back(budget_).Take(bytes).ok()) ++count;
    return count;
  }

  MemoryBudget budget_{160 * kMib};
  std::vector<MemoryCharge> open_;
};

TEST_F(MemoryBudgetTest, LargerRequestsLeaveRoomForSmallerOnes) {
  EXPECT_EQ(Fill(10 * kMib), 12);
  EXPECT_EQ(Fill(kMib), 20);
  EXPECT_EQ(Fill(256 * kKib), 80);
  EXPECT_EQ(budget_.used(), budget_.limit());
  open_.clear();
  EXPECT_EQ(budget_.used(), 0);
  EXPECT_EQ(budget_.peak(), budget_.limit());
}

TEST_F(MemoryBudgetTest, ARequestIsAsLargeAsAllItsCharges) {
  Fill(10 * kMib);
  MemoryCharge first(budget_);
  EXPECT_TRUE(first.Take(3 * kMib).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(first.Another().Take(2 * kMib)));
}

TEST_F(MemoryBudgetTest, OneThatCouldNeverFitIsNotToldToTryAgain) {
  EXPECT_TRUE(MemoryCharge(budget_).Take(120 * kMib).ok());
  Fill(10 * kMib);
  EXPECT_TRUE(absl::IsResourceExhausted(MemoryCharge(budget_).Take(120 * kMib)));
  EXPECT_TRUE(absl::IsInvalidArgument(MemoryCharge(budget_).Take(120 * kMib + 1)));
}

TEST_F(MemoryBudgetTest, RunningRequestsGrowWhereNewOnesAreRefused) {
  MemoryCharge large(budget_);
  MemoryCharge small(budget_);
  EXPECT_TRUE(large.Take(10 * kMib).ok());
  Fill(10 * kMib);
  EXPECT_TRUE(large.TakeForReply(10 * kMib).ok());
  EXPECT_FALSE(large.HasRoomForReplies());
  EXPECT_FALSE(large.TakeForReply(1).ok());
  Fill(kKib);
  EXPECT_TRUE(small.HasRoomForReplies());
  EXPECT_TRUE(small.TakeForReply(200 * kKib).ok());
}

TEST_F(MemoryBudgetTest, ARefusalLastsWhenRoomComesBack) {
  MemoryCharge request(budget_);
  Fill(kKib);
  EXPECT_FALSE(request.Another().Take(1).ok());
  open_.clear();
  EXPECT_TRUE(absl::IsResourceExhausted(request.refusal()));
  EXPECT_FALSE(request.Take(1).ok());
}

TEST_F(MemoryBudgetTest, BytesFollowTheirCharge) {
  MemoryCharge whole(budget_);
  whole.Set(200 * kMib);
  MemoryCharge part = whole.Split(50);
  whole = std::move(part);
  EXPECT_EQ(budget_.used(), 50);
  whole.Set(20);
  EXPECT_EQ(budget_.used(), 20);
}

TEST_F(MemoryBudgetTest, OnlyTheThreadThatWorksForARequestChargesIt) {
  const auto takes_too_much = [] { return MemoryCharge::ForThisThread().Take(200 * kMib).ok(); };
  {
    const WorkingFor scope{MemoryCharge(budget_)};
    EXPECT_FALSE(takes_too_much());
    std::jthread([&] { EXPECT_TRUE(takes_too_much()); }).join();
  }
  EXPECT_TRUE(takes_too_much());
}

}  // namespace
}  // namespace conclave
