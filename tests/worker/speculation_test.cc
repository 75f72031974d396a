// The rules of speculation one by one. scheduler_test.cc has them all together, under random
// traffic.

#include <array>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "worker/scheduler/scheduler.h"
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
  return DraftDepth(settings, {}, {.spare_rows = 16, .max_step_tokens = max_step_tokens}, headers);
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

TEST(PlanAheadTest, ASequenceResumesWithPagesForAllThatMayBeAccepted) {
  Scheduler scheduler(CacheManager({.block_tokens = 2, .pools = {{.pages = 8}}}, true),
                      {.max_sequences = 1, .max_step_tokens = 16, .draft_room = 1});
  scheduler.Add(Request(99));
  const auto places = [](const StepPlan& plan) {
    Tokens found;
    for (const PageChange& change : plan.page_changes.front()) found.push_back(change.place);
    return found;
  };
  EXPECT_EQ(places(scheduler.Plan()), Tokens{0});
  const StepPlan* second = scheduler.PlanAhead(2);
  ASSERT_NE(second, nullptr);
  EXPECT_TRUE(second->sequences.front().resumes);
  EXPECT_EQ(second->positions, Tokens({1, 2, 3}));
  EXPECT_EQ(places(*second), Tokens({1, 2}));

  scheduler.Commit({.sampled_tokens = {4}}, {{5, 6}});
  const StepPlan* third = scheduler.PlanAhead(2);
  ASSERT_NE(third, nullptr);
  EXPECT_EQ(third->positions, Tokens({2, 3, 4}));
  EXPECT_EQ(places(*third), Tokens{3}) << "its rows may reach position 6, and its drafts 7";
}

TEST(PlanAheadTest, AFollowerWaitsForThePrefixThatThePendingStepComputes) {
  Scheduler scheduler(CacheManager({.block_tokens = 2, .pools = {{.pages = 16}}}, true),
                      {.max_sequences = 2, .max_step_tokens = 8});
  control::Submit submit = Request(9);
  while (submit.tokens_size() < 7) submit.add_tokens(submit.tokens_size());
  submit.set_prompt_length(7);
  scheduler.Add(submit);
  scheduler.Plan();
  submit.mutable_id()->set_request(1);
  scheduler.Add(submit);
  EXPECT_EQ(scheduler.PlanAhead(0)->positions, Tokens{7});
  scheduler.Commit({.sampled_tokens = {4}});
  EXPECT_EQ(scheduler.PlanAhead(0)->positions, Tokens({8, 6}));
}

// The second step of a request, in which the model draws `drawn` against `drafts`.
control::Progress Verify(int max_tokens, const Tokens& drafts, Tokens drawn, int pages = 8) {
  Scheduler scheduler(CacheManager({.block_tokens = 2, .pools = {{.pages = pages}}}, true),
                      {.max_sequences = 1, .max_step_tokens = 16});
  scheduler.Add(Request(1 + max_tokens));
  scheduler.Plan();
  scheduler.Commit({.sampled_tokens = {9}}, {drafts});
  drawn.resize(scheduler.Plan().draws);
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
