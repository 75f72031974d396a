#include "kernels/scratch_stack.h"

#include <vector>

#include <gtest/gtest.h>

namespace conclave::kernels {
namespace {

// Returns the addresses of its three buffers.
std::vector<void*> TakeForRows(ScratchStack& scratch, int rows) {
  const ScratchStack::Scope outer(scratch);
  std::vector<void*> taken = {scratch.Floats("logits", rows, 64).data};
  {
    const ScratchStack::Scope inner(scratch);
    taken.push_back(scratch.Activations("hidden", rows, 512).data);
  }
  taken.push_back(scratch.Take<int32_t>("choices", rows));
  return taken;
}

TEST(ScratchStackTest, ADryRunGivesTheRoomThatARealOneNeeds) {
  ScratchStack dry = ScratchStack::ForDryRun(Encoding::kBfloat16);
  TakeForRows(dry, 4);
  EXPECT_EQ(dry.peak_bytes(), 4 * (64 * 4 + 512 * 2));

  std::vector<std::byte> memory(dry.peak_bytes());
  ScratchStack scratch(memory.data(), memory.size(), Encoding::kBfloat16);
  const std::vector<void*> expected = {memory.data(), &memory[1024], &memory[1024]};
  EXPECT_EQ(TakeForRows(scratch, 4), expected);
  EXPECT_EQ(TakeForRows(scratch, 4), expected);
  EXPECT_DEATH(TakeForRows(scratch, 5), "room for hidden");
}

TEST(ScratchStackTest, ItNoticesMoreRowsThanAnOperationCanIndex) {
  ScratchStack dry = ScratchStack::ForDryRun(Encoding::kFloat32);
  dry.Floats("most", (int64_t{1} << 31) - 1, 8);
  EXPECT_FALSE(dry.had_too_many_rows());
  dry.Floats("too many", int64_t{1} << 31, 8);
  EXPECT_TRUE(dry.had_too_many_rows());
}

}  // namespace
}  // namespace conclave::kernels
