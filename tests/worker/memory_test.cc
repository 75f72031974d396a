// What a rank keeps in memory: its cache and its experts.

#include "kernels/cpu/cpu_device.h"
#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"
#include "worker/cache/cache_budget.h"
#include "worker/memory/memory_plan.h"
#include "worker/weights/expert_shard.h"

namespace conclave::worker {
namespace {

struct CacheRequest {
  int64_t kv_cache_tokens = 0;
  int max_model_len = 0;
  int max_num_seqs = 100;
  uint64_t weight_bytes = 1000;
  uint64_t table_bytes_per_block = 0;
};

// The default weights leave room for 1,000 tokens, and the model has 500 positions.
absl::StatusOr<int64_t> Choose(const CacheRequest& request) {
  control::EngineSettings settings;
  settings.set_block_size(16);
  settings.set_kv_cache_tokens(request.kv_cache_tokens);
  settings.set_max_model_len(request.max_model_len);
  settings.set_max_num_seqs(request.max_num_seqs);
  return ChooseCacheTokens(settings, 500,
                           {.share_bytes = 11000,
                            .weight_bytes = request.weight_bytes,
                            .bytes_per_token = 10,
                            .table_bytes_per_block = request.table_bytes_per_block});
}

TEST(CacheBudgetTest, TakesHalfOfTheRoomButNoMoreThanSequencesCanFill) {
  EXPECT_EQ(Choose({}).value(), 496);
  EXPECT_EQ(Choose({.max_model_len = 40, .max_num_seqs = 2}).value(), 96);
  EXPECT_EQ(Choose({.weight_bytes = 10840}).value(), 16);
}

TEST(CacheBudgetTest, GivesWhatIsAskedForInWholeBlocks) {
  EXPECT_EQ(Choose({.kv_cache_tokens = 900}).value(), 912);
  EXPECT_EQ(Choose({.max_model_len = 499}).value(), 512);
}

TEST(CacheBudgetTest, SaysWhatDoesNotFit) {
  EXPECT_TRUE(FailsWith(Choose({.weight_bytes = 10900}), "the weights take"));
  EXPECT_TRUE(FailsWith(Choose({.kv_cache_tokens = 993}), "--kv-cache-tokens to at most 992"));
  EXPECT_TRUE(FailsWith(Choose({.max_model_len = 400, .weight_bytes = 8000}),
                        "--max-model-len to at most 288"));
  EXPECT_TRUE(FailsWith(Choose({.kv_cache_tokens = 32, .max_model_len = 33}), "does not fit"));
}

TEST(CacheBudgetTest, PageTablesGrowWithTheCacheUpToTheLongestSequence) {
  // The longest has 32 blocks. Their tables leave 8,400 bytes, for 52 blocks of 160.
  EXPECT_TRUE(
      FailsWith(Choose({.kv_cache_tokens = 900, .table_bytes_per_block = 50}), "at most 832"));
  // Each of 25 blocks takes 400 bytes with its share of the tables.
  EXPECT_TRUE(
      FailsWith(Choose({.kv_cache_tokens = 900, .table_bytes_per_block = 240}), "at most 400"));
}

TEST(MemoryPlannerTest, BoundsTheShareOfUnequalExperts) {
  constexpr uint64_t kMatrixBytes = uint64_t{12} * 7 * 2;
  checkpoint::DraftCheckpoint draft;
  draft.tensors[checkpoint::ExpertTensorName(1, 4, "up")] =
      checkpoint::RandomTensor("wide", {7, 12}, "F32");
  const std::unique_ptr<checkpoint::Checkpoint> checkpoint = draft.WriteAndOpen().value();
  const MemoryPlanner planner(*checkpoint);
  // The fullest rank has so many of the ten experts, the larger one among them.
  for (const auto& [ranks, experts] : {std::pair(1, 10), {2, 5}, {3, 4}, {4, 3}, {7, 2}, {16, 1}}) {
    EXPECT_EQ(planner.FullestExpertShare(ranks), (3 * experts + 1) * kMatrixBytes) << ranks;
  }
}

// The parameter says whether the checkpoint stacks a layer's experts in one tensor.
class ExpertShardTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr uint64_t kHidden = 12;
  static constexpr uint64_t kWidth = 7;
  static constexpr uint64_t kExpertBytes = 3 * kHidden * kWidth * 2;

  ExpertShardTest() {
    if (GetParam()) draft_.FuseExperts(/*transposed=*/false);
    checkpoint_ = draft_.WriteAndOpen().value();
    shard_.emplace(*checkpoint_, *device_);
  }

  ExpertShard& shard() { return *shard_; }

  // Returns how many turns that took, each as short as can be.
  int DoAllChores() {
    int turns = 0;
    for (; shard_->has_chores(); ++turns)
      EXPECT_TRUE(IsOk(shard_->DoChores({}, [] { return false; })));
    return turns;
  }

  // Holds rank 1's experts, and returns how many bytes that read.
  uint64_t BytesToHold(const Placement& placement) {
    const uint64_t before = checkpoint_->bytes_read();
    EXPECT_TRUE(IsOk(shard_->Hold(placement, 1, [] { return false; })));
    for (int layer = 0; layer < checkpoint::DraftCheckpoint::kLayers; ++layer) {
      for (int expert = 0; expert < checkpoint::DraftCheckpoint::kExperts; ++expert) {
        EXPECT_EQ(shard_->tables(layer).w2[expert].data != nullptr, placement[layer][expert] == 1);
      }
    }
    return checkpoint_->bytes_read() - before;
  }

 private:
  checkpoint::DraftCheckpoint draft_{kHidden, kWidth};
  std::unique_ptr<kernels::Device> device_ = kernels::MakeCpuDevice(1);
  std::unique_ptr<checkpoint::Checkpoint> checkpoint_;
  std::optional<ExpertShard> shard_;
};

INSTANTIATE_TEST_SUITE_P(SeparateAndFused, ExpertShardTest, testing::Bool());

TEST_P(ExpertShardTest, ReadsOnlyItsOwnExpertsAndThenOnlyThoseItLacks) {
  EXPECT_EQ(BytesToHold({{0, 0, 1, 1, 2}, {0, 1, 2, 2, 2}}), 3 * kExpertBytes);
  const uint64_t held_by_three = shard().bytes();
  EXPECT_EQ(BytesToHold({{0, 0, 1, 1, 2}, {0, 1, 2, 2, 2}}), 0);
  EXPECT_EQ(BytesToHold({{0, 0, 0, 1, 1}, {0, 1, 1, 0, 0}}), 2 * kExpertBytes);
  EXPECT_EQ(shard().bytes(), held_by_three / 3 * 4);
  EXPECT_EQ(BytesToHold({{0, 0, 0, 0, 0}, {0, 0, 0, 0, 0}}), 0);
  EXPECT_EQ(shard().bytes(), 0);
}

TEST_P(ExpertShardTest, LoadsWhatItExpectsInTurnsAndBesideItsTables) {
  const Placement coming = {{1, 1, 1, 0, 0}, {1, 1, 0, 0, 0}};
  BytesToHold({{1, 0, 0, 0, 0}, {1, 0, 0, 0, 0}});
  const uint64_t serving = shard().bytes();
  shard().Expect(coming, 1);
  EXPECT_GE(DoAllChores(), 3 * 3);
  EXPECT_EQ(shard().tables(0).w2[1].data, nullptr);
  EXPECT_EQ(shard().bytes(), serving);
  EXPECT_EQ(BytesToHold(coming), 0);
}

TEST_P(ExpertShardTest, FreesLaterUnlessItNeedsTheRoom) {
  const Placement many = {{1, 1, 1, 0, 0}, {0, 0, 0, 0, 0}};
  const Placement few = {{1, 0, 0, 0, 0}, {0, 0, 0, 0, 0}};
  BytesToHold(many);
  BytesToHold(few);
  EXPECT_EQ(DoAllChores(), 2);
  shard().Expect(many, 1);
  DoAllChores();
  shard().Expect({}, 1);
  EXPECT_EQ(DoAllChores(), 2);
  EXPECT_EQ(BytesToHold(many), 2 * kExpertBytes);

  BytesToHold({{0, 0, 0, 1, 1}, {0, 0, 0, 0, 0}});
  EXPECT_FALSE(shard().has_chores());
  EXPECT_EQ(BytesToHold(many), 3 * kExpertBytes);
}

TEST_P(ExpertShardTest, KeepsWhatAnInterruptedLoadHadRead) {
  const Placement placement = {{1, 1, 1, 1, 1}, {0, 0, 0, 0, 0}};
  int asked = 0;
  EXPECT_TRUE(absl::IsCancelled(shard().Hold(placement, 1, [&] { return ++asked > 7; })));
  EXPECT_EQ(BytesToHold(placement), 3 * kExpertBytes);
}

}  // namespace
}  // namespace conclave::worker
