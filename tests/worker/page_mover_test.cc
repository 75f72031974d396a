// A rank whose tier can be held up or spoilt. Its model writes each token into its cell of a page,
// and checks all the cells before it.

#include "worker/tiers/page_mover.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <numeric>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "tests/status_expectations.h"
#include "worker/scheduler/scheduler.h"

namespace conclave::worker {
namespace {

constexpr int kMovedBlockTokens = 4;
constexpr int kDevicePages = 16;
constexpr size_t kMovedPageBytes = kMovedBlockTokens * sizeof(int32_t);
constexpr int kMovedPromptTokens = 41;

class MoodyMedium final : public PageLog::Medium {
 public:
  explicit MoodyMedium(size_t bytes) : ring_(bytes) {}

  bool Read(uint64_t offset, std::span<std::byte> to) override {
    while (hangs) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::copy_n(&ring_[offset], to.size(), to.data());
    return to.size() != kMovedPageBytes || ++page_reads != failing_read;
  }
  bool Write(uint64_t offset, std::span<const std::byte> from) override {
    std::ranges::copy(from, &ring_[offset]);
    return true;
  }

  std::atomic<bool> hangs = false;
  std::atomic<int> page_reads = 0;
  std::atomic<int> failing_read = 0;

 private:
  std::vector<std::byte> ring_;
};

class PageMoverTest : public testing::Test {
 protected:
  void Start(std::chrono::milliseconds patience = std::chrono::hours(1)) {
    const PageLog::Shape shape = PageLog::Shape::For(1 << 16, kMovedPageBytes);
    const auto words = std::make_shared<std::vector<uint64_t>>(shape.table_bytes() / 8);
    const std::span<std::byte> table = std::as_writable_bytes(std::span(*words));
    PageLog::Format(table, shape, [](uint64_t /*index*/) { return PageLog::Entry(); });
    auto owned = std::make_unique<MoodyMedium>(shape.ring_bytes);
    medium_ = owned.get();
    tiers_ = std::make_unique<CacheTiers>(
        "", 0,
        std::make_unique<PageLog>(std::shared_ptr<std::byte>(words, table.data()), shape,
                                  std::move(owned)),
        nullptr);
    CacheLayout layout = {.block_tokens = kMovedBlockTokens, .pools = {{}}};
    layout.Resize(int64_t{kDevicePages} * kMovedBlockTokens, 4, 64);
    scheduler_ =
        std::make_unique<Scheduler>(CacheManager(layout, true, tiers_.get()),
                                    SchedulerLimits{.max_sequences = 4, .max_step_tokens = 64});
    // A tray holds three pages.
    const PageMap map({{{reinterpret_cast<std::byte*>(cells_.data()), kMovedPageBytes}}});
    mover_ = PageMover::Create(map, {3 * map.BytesInTray(0), patience}, scheduler_->cache(),
                               *tiers_, *backend_)
                 .value();
    // The third prompt leaves nothing of the first on the device.
    for (const int32_t text : {100, 200, 300}) Finish(Send(text));
    const std::vector<int32_t> first = Prompt(100, kMovedPromptTokens);
    std::vector<BlockHash> hashes;
    HashBlocks(HashScope(""), first, {kMovedBlockTokens}, kMovedPromptTokens / kMovedBlockTokens,
               hashes);
    for (const BlockHash& hash : hashes) {
      while (!tiers_->Has({0, hash})) std::this_thread::yield();
    }
  }

  void TearDown() override { medium_->hangs = false; }

  int Send(int32_t text, int length = kMovedPromptTokens, int output = 1) {
    control::Submit submit;
    submit.mutable_id()->set_request(++last_id_);
    submit.set_call(last_id_);
    for (const int32_t token : Prompt(text, length)) submit.add_tokens(token);
    submit.set_prompt_length(length);
    submit.mutable_decoding()->set_max_tokens(output);
    submit.mutable_decoding()->set_repetition_penalty(1);
    scheduler_->Add(submit);
    return last_id_;
  }

  void Step() {
    ASSERT_TRUE(IsOk(mover_->Tend(/*step_is_running=*/false)));
    const StepPlan& plan = scheduler_->Plan();
    mover_->BeginReads();
    for (size_t index = 0; index < plan.sequences.size(); ++index) {
      const Sequence& sequence = *scheduler_->planned()[index];
      const kernels::PlannedSequence& rows = plan.sequences[index];
      for (int at = 0; at < rows.first_position + rows.row_count; ++at) {
        int32_t& cell = cells_[sequence.cache.pages[0][at / kMovedBlockTokens] * kMovedBlockTokens +
                               at % kMovedBlockTokens];
        if (at >= rows.first_position) cell = sequence.tokens()[at];
        ASSERT_EQ(cell, sequence.tokens()[at]) << at;
      }
    }
    scheduler_->Commit({.sampled_tokens = std::vector<int32_t>(plan.draws, 1)});
    ASSERT_TRUE(IsOk(mover_->SavePublished()));
    const control::StepReport report = scheduler_->TakeReport().value_or(control::StepReport());
    for (const control::Progress& progress : report.progress()) {
      outcomes_[progress.id().request()].MergeFrom(progress);
    }
  }

  // All of its progress, merged.
  const control::Progress& Finish(int id) {
    while (outcomes_[id].finish_reason() == v1::FINISH_REASON_UNSPECIFIED && !HasFailure()) Step();
    return outcomes_[id];
  }

  MoodyMedium* medium_ = nullptr;
  std::map<uint64_t, control::Progress> outcomes_;
  const std::unique_ptr<Backend> backend_ = MakeCpuBackend({.threads = 1}, {}).value();
  std::unique_ptr<CacheTiers> tiers_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<PageMover> mover_;

 private:
  static std::vector<int32_t> Prompt(int32_t text, int length) {
    std::vector<int32_t> tokens(length);
    std::iota(tokens.begin(), tokens.end(), text);
    return tokens;
  }

  std::vector<int32_t> cells_ = std::vector<int32_t>(size_t{kDevicePages} * kMovedBlockTokens);
  int last_id_ = 0;
};

TEST_F(PageMoverTest, OthersStepWhileAPrefixIsRead) {
  Start();
  medium_->hangs = true;
  const int returning = Send(100);
  EXPECT_EQ(Finish(Send(400, 3, 12)).tokens_size(), 12);
  EXPECT_TRUE(outcomes_[returning].tokens().empty());
  medium_->hangs = false;
  EXPECT_EQ(Finish(returning).cached_tokens(), 40);
  EXPECT_EQ(Finish(returning).fetched_tokens(), 40);
}

TEST_F(PageMoverTest, APrefixThatTwoWantIsReadOnce) {
  Start();
  const int first = Send(100);
  const int second = Send(100);
  EXPECT_EQ(Finish(first).fetched_tokens(), 40);
  EXPECT_EQ(Finish(second).cached_tokens(), 40);
  EXPECT_EQ(medium_->page_reads, 10);
}

TEST_F(PageMoverTest, ABadPageEndsThePrefix) {
  Start();
  // One tray, so that its reads come in order.
  medium_->failing_read = 3;
  EXPECT_EQ(Finish(Send(100, 13)).cached_tokens(), 8);
}

TEST_F(PageMoverTest, ATierThatHangsCostsOnlyTheComputation) {
  Start(std::chrono::milliseconds(1));
  medium_->hangs = true;
  // The first takes every tray, and the second finds none.
  EXPECT_EQ(Finish(Send(100)).cached_tokens(), 0);
  EXPECT_EQ(Finish(Send(200)).cached_tokens(), 0);
}

TEST_F(PageMoverTest, PagesThatArriveForARequestThatHasLeftGoNowhere) {
  Start();
  medium_->hangs = true;
  control::AttemptId leaving;
  leaving.set_request(Send(100));
  Step();
  scheduler_->Abort(leaving);
  const int successor = Send(500, kMovedPromptTokens, 20);
  Step();
  medium_->hangs = false;
  while (medium_->page_reads < 10) std::this_thread::yield();
  EXPECT_EQ(Finish(successor).tokens_size(), 20);
  EXPECT_EQ(Finish(Send(100)).cached_tokens(), 40);
}

}  // namespace
}  // namespace conclave::worker
