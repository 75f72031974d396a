#include "worker/host/shared_copy.h"

#include <unistd.h>

#include <algorithm>

#include <gtest/gtest.h>

#include "base/status.h"
#include "tests/status_expectations.h"

namespace conclave::worker {
namespace {

// A copy that is filled with `value`, unless one of that name exists.
absl::StatusOr<std::shared_ptr<std::byte>> CopyOf(std::string_view name, int value) {
  return SharedCopy(fmt::format("{} of test {}", name, getpid()), 5000,
                    [&](std::span<std::byte> to) {
                      std::ranges::fill(to, std::byte(value));
                      return value == 0 ? DataLoss("the disk failed") : absl::OkStatus();
                    });
}

TEST(SharedCopyTest, IsFilledOnceAndLastsWhileAnyoneHoldsIt) {
  std::shared_ptr<std::byte> first = CopyOf("table", 1).value();
  std::shared_ptr<std::byte> second = CopyOf("table", 2).value();
  EXPECT_EQ(second.get()[4999], std::byte{1});
  EXPECT_EQ(*CopyOf("other table", 3).value(), std::byte{3});
  first.reset();
  EXPECT_EQ(*CopyOf("table", 4).value(), std::byte{1});
  second.reset();
  EXPECT_EQ(*CopyOf("table", 5).value(), std::byte{5});
}

TEST(SharedCopyTest, OneThatFailedIsFilledAgain) {
  EXPECT_TRUE(FailsWith(CopyOf("table", 0).status(), "the disk failed"));
  EXPECT_EQ(*CopyOf("table", 6).value(), std::byte{6});
}

}  // namespace
}  // namespace conclave::worker
