// The rules of speculation one by one. scheduler_test.cc has them all together, under random
// traffic.

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include <gtest/gtest.h>

#include "worker/scheduler/scheduler.h"
#include "worker/speculation/block_drafts.h"
#include "worker/speculation/drafter.h"
#include "worker/speculation/ngram.h"

namespace conclave::worker {
namespace {

using Tokens = std::vector<int32_t>;

TEST(NgramTest, TakesWhatFollowedTheLongestMatchAndThenTheLatest) {
  const Tokens earlier = {1, 2, 3, 10, 11, 2, 3, 20, 21, 2, 3, 30, 31, 1};
  EXPECT_EQ(LookUpNgram(earlier, Tokens{2, 3}, {1, 3}, 2), Tokens({10, 11}));
  EXPECT_EQ(LookUpNgram(earlier, Tokens{2, 3}, {1, 2}, 2), Tokens({30, 31}));
  EXPECT_EQ(LookUpNgram(earlier, Tokens{2, 3}, {4, 5}, 2), Tokens());
  EXPECT_EQ(LookUpNgram(earlier, Tokens{9}, {1, 5}, 2), Tokens());
  EXPECT_EQ(LookUpNgram({}, Tokens{9}, {1, 5}, 2), Tokens());
}

TEST(NgramTest, AMatchNearTheEndRepeats) {
  EXPECT_EQ(LookUpNgram(Tokens{7, 1, 2}, Tokens{1}, {1, 1}, 5), Tokens({2, 1, 2, 1, 2}));
}

int DepthFor(const control::Speculation& settings, int sequences, int max_step_tokens = 1000) {
  const std::array<StepHeader, 3> headers = {{{}, {.drafting = sequences}, {}}};
  return DraftDepth(settings, {.spare_rows = 16, .max_step_tokens = max_step_tokens}, headers);
}

TEST(DraftDepthTest, FallsAsTheBusiestRankFills) {
  control::Speculation settings;
  settings.set_depth(3);
  for (const auto& [sequences, depth] :
       {std::pair(0, 0), {1, 3}, {5, 3}, {6, 2}, {16, 1}, {17, 0}}) {
    EXPECT_EQ(DepthFor(settings, sequences), depth) << sequences;
  }
  EXPECT_EQ(DepthFor(settings, 4, /*max_step_tokens=*/11), 1);
  EXPECT_EQ(DepthFor({}, 1), 0);
}

TEST(DraftDepthTest, TiersReplaceTheDevicesRule) {
  control::Speculation settings;
  settings.set_depth(3);
  for (const auto& [fewest, depth] : {std::pair(1, 9), {3, 1}, {100, 0}}) {
    control::Speculation::Tier& tier = *settings.add_tiers();
    tier.set_fewest_sequences(fewest);
    tier.set_depth(depth);
  }
  for (const auto& [sequences, depth] : {std::pair(2, 3), {3, 1}, {99, 1}, {100, 0}}) {
    EXPECT_EQ(DepthFor(settings, sequences), depth) << sequences;
  }
}

constexpr int32_t kStop = 0;

control::Submit Request(int max_tokens) {
  control::Submit submit;
  submit.add_tokens(9);
  submit.set_prompt_length(1);
  submit.mutable_decoding()->set_max_tokens(max_tokens);
  submit.mutable_decoding()->set_repetition_penalty(1);
  submit.mutable_decoding()->add_stop_tokens(kStop);
  return submit;
}

TEST(SequenceTest, AssumedTokensAreDrawnAfterAsRealOnesAre) {
  control::Submit submit = Request(99);
  control::Decoding& decoding = *submit.mutable_decoding();
  decoding.set_min_tokens(4);
  decoding.set_repetition_penalty(1.3F);
  decoding.set_presence_penalty(0.7F);
  decoding.set_frequency_penalty(0.1F);
  (*decoding.mutable_logit_bias())[5] = 0.3F;
  const auto draw = [](const Sequence& sequence, std::span<const int32_t> assumed) {
    std::vector<kernels::LogitEdit> edits;
    const int position = sequence.NextDraw(assumed, edits).position;
    std::vector<std::tuple<int32_t, float, float>> sorted(edits.size());
    std::ranges::transform(edits, sorted.begin(), [](const kernels::LogitEdit& edit) {
      return std::tuple(edit.token, edit.repetition, edit.offset);
    });
    std::ranges::sort(sorted);
    return std::pair(position, sorted);
  };

  const Tokens tokens = {4, 7, 7, 5, 9, 4, 7};
  Sequence behind(submit);
  behind.Append(tokens.front());
  Sequence real = behind;
  for (size_t count = 1; count < tokens.size(); ++count) {
    real.Append(tokens[count]);
    EXPECT_EQ(draw(behind, std::span(tokens).subspan(1, count)), draw(real, {})) << count;
  }
}

TEST(BlockDraftsTest, RopePositionsCountOnFromThePlansAndNotFromTheCache) {
  Sequence sequence(Request(99));
  sequence.Append(4);
  const StepPlan plan = {.tokens = {9, 4},
                         .positions = {30, 40},
                         .sequences = {{.row_count = 2}},
                         .draws = {{.count = 1, .may_draft = true}},
                         .sampled = {.rows = {1}}};
  const StepResult result = {.sampled_tokens = {5}};
  std::vector<std::pair<int, Tokens>> passes;
  const auto run = [&](const StepPlan& pass, StepResult& drawn) {
    passes.emplace_back(pass.sequences.front().first_position, pass.positions);
    drawn.sampled_tokens = {6};
    return absl::OkStatus();
  };
  ASSERT_TRUE(DraftWithBlock({plan, result, {&sequence}}, /*depth=*/3, run).ok());
  EXPECT_EQ(passes, decltype(passes)({{0, {30, 40}}, {2, {41}}, {3, {42}}}));
}

// The second step of a request, in which the model draws `drawn` against `drafts`.
control::Progress Verify(int max_tokens, const Tokens& drafts, Tokens drawn, int pages = 8) {
  Scheduler scheduler(CacheManager({.block_tokens = 2, .pools = {{.pages = pages}}}, true),
                      {.max_sequences = 1, .max_step_tokens = 16});
  scheduler.Add(Request(1 + max_tokens));
  scheduler.Plan();
  scheduler.Commit({.sampled_tokens = {9}}, {drafts});
  drawn.resize(scheduler.Plan().sampling.size());
  scheduler.Commit({.sampled_tokens = drawn});
  return scheduler.TakeReport()->progress(1);
}

Tokens TokensOf(const control::Progress& progress) {
  return {progress.tokens().begin(), progress.tokens().end()};
}

TEST(VerifierTest, NothingCountsAfterTheFirstWrongDraft) {
  const control::Progress progress = Verify(9, {1, 2, 3, 4}, {1, 2, 8, 4, 5});
  EXPECT_EQ(TokensOf(progress), Tokens({1, 2, 8}));
  EXPECT_EQ(progress.drafted(), 4);
  EXPECT_EQ(progress.accepted(), 2);
  EXPECT_EQ(TokensOf(Verify(9, {1, 2}, {1, 2, 3})), Tokens({1, 2, 3}));
}

TEST(VerifierTest, TheLengthHidesNoEarlierStopAndNoLaterOneHidesIt) {
  const control::Progress stopped = Verify(5, {1, 2, kStop, 4, 5}, {1, 2, kStop, 4, 5, 6});
  EXPECT_EQ(TokensOf(stopped), Tokens({1, 2, kStop}));
  EXPECT_EQ(stopped.finish_reason(), v1::FINISH_REASON_STOP);
  const control::Progress cut = Verify(5, {1, 2, 3, 4, 5}, {1, 2, 3, 4, 5, kStop});
  EXPECT_EQ(TokensOf(cut), Tokens({1, 2, 3, 4, 5}));
  EXPECT_EQ(cut.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST(VerifierTest, AFailedDrawAfterADraftWaitsForItsOwnStep) {
  const control::Progress progress = Verify(9, {1, 2}, {1, 2, kernels::kNoToken});
  EXPECT_EQ(TokensOf(progress), Tokens({1, 2}));
  EXPECT_EQ(progress.error(), "");
  EXPECT_NE(Verify(9, {1, 2}, {kernels::kNoToken, 2, 3}).error(), "");
}

TEST(VerifierTest, AFullCacheCostsTheDraftsAndNotTheSequence) {
  const control::Progress progress = Verify(9, {1, 2}, {1, 2, 3}, /*pages=*/1);
  EXPECT_EQ(TokensOf(progress), Tokens({1}));
  EXPECT_EQ(progress.drafted(), 0);
}

}  // namespace
}  // namespace conclave::worker
