// Who waits for whom on one rank, counted in steps. The model always draws the same token.

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "worker/scheduler/scheduler.h"

namespace conclave::worker {
namespace {

using Flags = control::Scheduling;

constexpr int kStep = 128;

struct Limits {
  int slots = 8;
  int cache_tokens = 1 << 16;
  Flags flags;
  bool compresses = false;
  int late_reach = 0;
};

CacheLayout LayoutFor(const Limits& limits) {
  CacheLayout layout = {.block_tokens = 4, .pools = {{}}};
  if (limits.compresses) {
    layout = {.block_tokens = 32,
              .pools = {{.window = 16},
                        {},
                        {.window = 8, .run = 4, .pages_per_block = 8},
                        {.window = 32, .run = 32, .pages_per_block = 8}}};
  }
  layout.Resize(limits.cache_tokens, limits.slots, kStep);
  return layout;
}

struct Ask {
  int prompt = 8;
  int output = 1;
  int choices = 1;
  int priority = 0;
  int shared = 0;  // how many of its first tokens are those of every other prompt that has any
};

Flags WithPolicy(Flags::Policy policy) {
  Flags flags;
  flags.set_policy(policy);
  return flags;
}

class ScheduledRank {
 public:
  struct Record {
    int sent = 0;
    int first_token = 0;  // these two count steps, and are 0 until then
    int finished = 0;
    int tokens = 0;
    int computed = 0;
    int preemptions = 0;
  };

  explicit ScheduledRank(const Limits& limits = {})
      : scheduler(CacheManager(LayoutFor(limits), /*prefix_caching=*/true),
                  {.max_sequences = limits.slots,
                   .max_step_tokens = kStep,
                   .scheduling = limits.flags,
                   .long_prompt_tokens = 1000,
                   .late_reach = limits.late_reach}) {}

  // Returns the id of the first choice. The others follow it, and each has a prompt of its own.
  int Send(const Ask& ask) {
    const auto first = static_cast<int>(records.size());
    for (int id = first; id < first + ask.choices; ++id) {
      control::Submit submit;
      submit.mutable_id()->set_request(id);
      submit.set_call(first);
      submit.set_priority(ask.priority);
      submit.set_prompt_length(ask.prompt);
      for (int at = 0; at < ask.prompt; ++at) submit.add_tokens(at < ask.shared ? 0 : id + 1);
      submit.mutable_decoding()->set_max_tokens(ask.output);
      submit.mutable_decoding()->set_repetition_penalty(1);
      scheduler.Add(submit);
      records.push_back({.sent = steps});
    }
    return first;
  }

  // Returns the rows of the last step.
  int Run(int count = 1) {
    int rows = 0;
    for (; count > 0; --count) {
      ++steps;
      const StepPlan& plan = scheduler.Plan();
      rows = static_cast<int>(plan.tokens.size());
      total_rows += rows;
      shallow_rows += plan.shallow_rows;
      scheduler.Commit({.sampled_tokens = std::vector<int32_t>(plan.draws, 1)});
      if (const auto report = scheduler.TakeReport()) Note(*report);
    }
    return rows;
  }

  // The steps from its sending, or a number that is too large.
  int FirstToken(int id) {
    while (records[id].first_token == 0 && steps < records[id].sent + 5000) Run();
    return (records[id].first_token > 0 ? records[id].first_token : steps) - records[id].sent;
  }

  Scheduler scheduler;
  std::vector<Record> records;
  int steps = 0;
  int64_t total_rows = 0;
  int64_t shallow_rows = 0;

 private:
  void Note(const control::StepReport& report) {
    for (const control::AttemptId& id : report.preempted()) ++records[id.request()].preemptions;
    for (const control::Progress& progress : report.progress()) {
      Record& record = records[progress.id().request()];
      record.computed = progress.computed();
      record.tokens += progress.tokens_size();
      if (record.first_token == 0 && record.tokens > 0) record.first_token = steps;
      if (progress.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) record.finished = steps;
    }
  }
};

TEST(FairnessTest, AShortPromptPassesLongOnesThatRunOrQueue) {
  for (const int slots : {2, 8}) {
    ScheduledRank rank({.slots = slots});
    for (int length = 6000; length > 1000; length /= 2) {
      for (int copy = 0; copy < 4; ++copy) rank.Send({.prompt = length});
      rank.Run(2);
      EXPECT_EQ(rank.FirstToken(rank.Send({.prompt = 40})), 1);
      EXPECT_LE(rank.FirstToken(rank.Send({.prompt = 200})), 3);
    }
  }
}

TEST(FairnessTest, EveryChoiceOfAShortCallPassesALongPrompt) {
  ScheduledRank rank;
  rank.Send({.prompt = 9000});
  rank.Run();
  EXPECT_EQ(rank.FirstToken(rank.Send({.prompt = 20, .output = 50, .choices = 4}) + 3), 1);
}

TEST(FairnessTest, ALongPromptKeepsAQuarterOfEachStepUnderAFloodOfShortOnes) {
  ScheduledRank rank;
  const int long_one = rank.Send({.prompt = 40 * kStep / 4});
  for (int step = 0; step < 40; ++step) {
    for (int count = 0; count < 4; ++count) rank.Send({.prompt = 50});
    EXPECT_EQ(rank.Run(), kStep);
  }
  EXPECT_GE(rank.records[long_one].finished, 38);
}

TEST(FairnessTest, TheLastSlotGoesToTheOldestAndTheShortestInTurn) {
  ScheduledRank rank({.slots = 1});
  const int first = rank.Send({.prompt = 100});
  for (const int prompt : {100, 100, 10, 10}) rank.Send({.prompt = prompt});
  rank.Run(5);
  std::vector<int> order;
  for (int id = first; id < first + 5; ++id) order.push_back(rank.records[id].finished);
  EXPECT_EQ(order, (std::vector{1, 3, 5, 2, 4}));
}

TEST(FairnessTest, ACachedPrefixMakesAPromptShort) {
  ScheduledRank rank;
  rank.FirstToken(rank.Send({.prompt = 8000, .shared = 8000}));
  rank.Send({.prompt = 4000});
  rank.Run();
  EXPECT_EQ(rank.FirstToken(rank.Send({.prompt = 8020, .shared = 8000})), 1);
}

TEST(FairnessTest, PromptsThatComeTogetherComputeTheirCommonPrefixOnce) {
  ScheduledRank rank;
  const int longest = rank.Send({.prompt = 9000, .shared = 2000});
  for (int copy = 0; copy < 3; ++copy) rank.Send({.prompt = 2020, .shared = 2000});
  EXPECT_LE(rank.FirstToken(longest + 3), 2000 / kStep + 3);
  rank.FirstToken(longest);
  EXPECT_LE(rank.total_rows, 9000 + 3 * kStep);
}

// The second prompt computes the prefix again, and leaves the snapshot that the others start from.
TEST(FairnessTest, WithFixedStateACommonPrefixIsComputedTwice) {
  ScheduledRank rank({.slots = 32, .compresses = true});
  for (int copy = 0; copy < 20; ++copy) rank.Send({.prompt = 3100, .shared = 3008});
  while (rank.Run() > 0) {
  }
  EXPECT_EQ(rank.total_rows, 2 * 3008 + 20 * 92);
}

TEST(FairnessTest, PromptsThatShareAStepPreemptNobodyForFixedState) {
  for (const int slots : {2, 3, 4}) {
    ScheduledRank rank({.slots = slots, .compresses = true});
    std::mt19937 random(1);
    for (int call = 0; call < 300; ++call) {
      rank.Send({.prompt = 20 + static_cast<int>(random() % 1000)});
      rank.Run(3);
    }
    while (rank.Run() > 0) {
    }
    EXPECT_EQ(std::ranges::count(rank.records, 0, &ScheduledRank::Record::finished), 0);
    EXPECT_EQ(std::ranges::count(rank.records, 0, &ScheduledRank::Record::preemptions), 300)
        << slots;
  }
}

TEST(FairnessTest, ASequenceIsAnnouncedWhenItEntersTheSteps) {
  ScheduledRank rank;
  const auto announce = [&] {
    rank.scheduler.Plan();
    std::vector<uint64_t> requests;
    if (!rank.scheduler.AnnounceNewcomers()) return requests;
    const auto report = rank.scheduler.TakeReport();
    for (const control::Progress& progress : report->progress()) {
      requests.push_back(progress.id().request());
    }
    return requests;
  };
  rank.Send({.prompt = 3 * kStep, .output = 10});
  rank.Send({.prompt = 9 * kStep});
  EXPECT_EQ(announce(), std::vector<uint64_t>{0});
  EXPECT_TRUE(announce().empty());
  rank.Run(2);
  EXPECT_TRUE(announce().empty());
  rank.Run();
  EXPECT_EQ(announce(), std::vector<uint64_t>{1});
}

TEST(FairnessTest, TheReportedRoomDoesNotDependOnWhoWaits) {
  ScheduledRank rank({.slots = 1});
  const auto room = [&] {
    rank.scheduler.Plan();
    rank.scheduler.Commit({.sampled_tokens = {1}});
    return rank.scheduler.TakeReport()->load().free_cache_tokens();
  };
  rank.Send({.output = 1000});
  const int64_t alone = room();
  rank.Send({});
  EXPECT_EQ(room(), alone);
}

TEST(FairnessTest, ACallThatFillsTheSlotsTheCacheOrTheStepGivesWayToAnother) {
  for (const Limits& limits :
       {Limits{}, Limits{.slots = 64, .cache_tokens = 512}, Limits{.slots = kStep}}) {
    ScheduledRank rank(limits);
    rank.Send({.output = 400, .choices = 500});
    rank.Run(40);
    const int chat = rank.Send({.prompt = 60, .output = 20});
    EXPECT_LE(rank.FirstToken(chat), 3);
    rank.Run(19);
    EXPECT_EQ(rank.records[chat].tokens, 20);
  }
}

TEST(FairnessTest, ChatAfterChatIsAnsweredWhileACallKeepsTheCacheFull) {
  for (const int prompt : {100, 300}) {
    ScheduledRank rank({.slots = 64, .cache_tokens = 4096});
    rank.Send({.prompt = prompt, .output = 200, .choices = 2000});
    rank.Run(100);
    int longest = 0;
    for (int chat = 0; chat < 50; ++chat) {
      longest = std::max(longest, rank.FirstToken(rank.Send({.prompt = 30, .output = 10})));
      rank.Run(12);
    }
    EXPECT_LE(longest, 3) << prompt;
  }
}

TEST(FairnessTest, TwoCallsShareTheSlotsEvenlyAndThenStopPreempting) {
  ScheduledRank rank;
  rank.Send({.output = 30, .choices = 200});
  rank.Run(5);
  const int second = rank.Send({.prompt = 30, .output = 20, .choices = 100});
  rank.Run(200);
  std::array<int, 2> tokens = {};
  int preemptions = 0;
  for (int id = 0; id < std::ssize(rank.records); ++id) {
    tokens[id >= second ? 1 : 0] += rank.records[id].tokens;
    preemptions += rank.records[id].preemptions;
  }
  EXPECT_NEAR(tokens[0], tokens[1], 0.1 * tokens[0]);
  EXPECT_LE(preemptions, 8);
}

TEST(FairnessTest, ACallOfManyShortPromptsTakesTurnsWithALongerOne) {
  ScheduledRank rank({.slots = 64});
  rank.Send({.prompt = 16, .choices = 2000});
  rank.Run(10);
  EXPECT_LE(rank.FirstToken(rank.Send({.prompt = 900})), 11);
}

TEST(FairnessTest, APromptThatWaitsForRoomBlocksNoSmallerOneAndIsNotStarvedByThem) {
  ScheduledRank rank({.slots = 64, .cache_tokens = 2000});
  const int elder = rank.Send({.prompt = 900, .output = 100});
  rank.FirstToken(elder);
  const int large = rank.Send({.prompt = 1500});
  rank.Run();
  EXPECT_LE(rank.FirstToken(rank.Send({.prompt = 500, .output = 1000})), 6);
  while (rank.records[elder].finished == 0) {
    EXPECT_EQ(rank.FirstToken(rank.Send({.output = 10})), 1);
  }
  for (int step = 0; step < StepDivider::kStepsOfPatience - 1; ++step) {
    EXPECT_EQ(rank.FirstToken(rank.Send({.output = 10})), 1);
  }
  EXPECT_EQ(rank.records[large].computed, 0);
  for (int step = 0; step < 70; ++step) {
    rank.Send({.output = 10});
    rank.Run();
  }
  EXPECT_GT(rank.records[large].finished, 0);
  EXPECT_EQ(rank.records[large].preemptions, 0);
}

TEST(FairnessTest, AShortPromptBorrowsTheRoomThatALongOneNeedsOnlyLater) {
  ScheduledRank rank({.cache_tokens = 4000});
  const int long_one = rank.Send({.prompt = 3990});
  rank.Run();
  EXPECT_EQ(rank.FirstToken(rank.Send({.prompt = 40, .output = 1000})), 1);
  EXPECT_LE(rank.FirstToken(long_one), 3990 / kStep + 3);
  EXPECT_EQ(rank.records[long_one].preemptions, 0);
}

TEST(FairnessTest, UnderAFullCacheTheFairPolicyComputesAboutAsMuchAsOldestFirst) {
  std::map<Flags::Policy, std::pair<int64_t, int>> rows_and_steps;
  for (const Flags::Policy policy : {Flags::POLICY_FAIR, Flags::POLICY_FCFS}) {
    ScheduledRank rank({.slots = 64, .cache_tokens = 12000, .flags = WithPolicy(policy)});
    std::mt19937 random(1);
    for (int call = 0; call < 300; ++call) {
      rank.Send({.prompt = 20 + static_cast<int>(random() % (call % 5 == 0 ? 3000 : 400)),
                 .output = 1 + static_cast<int>(random() % 600),
                 .choices = call % 7 == 0 ? 4 : 1});
      rank.Run(3);
    }
    while (rank.Run() > 0) {
    }
    rows_and_steps[policy] = {rank.total_rows, rank.steps};
  }
  const auto [rows, steps] = rows_and_steps[Flags::POLICY_FCFS];
  EXPECT_LE(rows_and_steps[Flags::POLICY_FAIR].first, 1.1 * rows);
  EXPECT_LE(rows_and_steps[Flags::POLICY_FAIR].second, 1.1 * steps);
}

TEST(LateLayersTest, OnlyChunksNearTheLogitsOrASnapshotPassThroughThem) {
  ScheduledRank rank({.compresses = true, .late_reach = 100});
  // The snapshot is at token 992, which makes the chunk that ends at 896 the first that matters.
  rank.FirstToken(rank.Send({.prompt = 1020}));
  EXPECT_EQ(rank.total_rows, 1020);
  EXPECT_EQ(rank.shallow_rows, 6 * kStep);
}

TEST(PolicyTest, OldestFirstLetsNobodyPass) {
  ScheduledRank rank({.flags = WithPolicy(Flags::POLICY_FCFS)});
  rank.Send({.prompt = 10 * kStep});
  EXPECT_EQ(rank.FirstToken(rank.Send({})), 11);
}

TEST(PolicyTest, PriorityOrdersTheQueueButPreemptsOnlyUnderItsOwnPolicy) {
  for (const Flags::Policy policy : {Flags::POLICY_FAIR, Flags::POLICY_PRIORITY}) {
    ScheduledRank rank({.slots = 1, .flags = WithPolicy(policy)});
    const int running = rank.Send({.output = 10});
    rank.Run();
    const int plain = rank.Send({});
    const int urgent = rank.Send({.prompt = 100, .priority = -1});
    const bool strict = policy == Flags::POLICY_PRIORITY;
    EXPECT_EQ(rank.FirstToken(urgent), strict ? 1 : 10);
    EXPECT_EQ(rank.records[running].preemptions, strict ? 1 : 0);
    EXPECT_EQ(rank.FirstToken(plain), strict ? 2 : 11);
  }
}

TEST(PolicyTest, TheThresholdCapsAPromptsRowsUnlessItIsAlone) {
  Flags flags = WithPolicy(Flags::POLICY_FCFS);
  flags.set_long_prefill_token_threshold(50);
  ScheduledRank rank({.flags = flags});
  const int long_one = rank.Send({.prompt = 2000});
  EXPECT_EQ(rank.Run(), kStep);
  EXPECT_EQ(rank.FirstToken(rank.Send({})), 1);
  EXPECT_EQ(rank.records[long_one].computed, kStep + 50);
}

TEST(PolicyTest, TheLimitsOnPartialPrefillsHoldBackOnlyWhatTheyName) {
  for (const bool only_long : {false, true}) {
    Flags flags;
    only_long ? flags.set_max_long_partial_prefills(1) : flags.set_max_num_partial_prefills(1);
    ScheduledRank rank({.flags = flags});
    rank.Send({.prompt = 9000});
    const int second_long = rank.Send({.prompt = 2000});
    const int medium = rank.Send({.prompt = 300});
    EXPECT_EQ(rank.FirstToken(rank.Send({})), 1);
    rank.Run(10);
    EXPECT_EQ(rank.records[second_long].computed, 0);
    EXPECT_EQ(rank.records[medium].finished > 0, only_long);
  }
}

// A group whose steps take a time that the scheduler is not told: the rank under test prefills, and
// its peer decodes or not.
TEST(PrefillPaceTest, PrefillLengthensAStepByNoMoreThanTheBudgetWhileAPeerDecodes) {
  constexpr double kDecode = 0.03;
  constexpr double kBudget = 0.5;
  for (const bool peer_decodes : {false, true}) {
    ScheduledRank rank;
    PrefillPace pace{std::chrono::duration<double>(kBudget)};
    const int long_one = rank.Send({.prompt = 20000});
    const ScheduledRank::Record& record = rank.records[long_one];
    double longest = 0;
    while (record.finished == 0) {
      const int position = record.computed;
      const int rows = rank.Run();
      const double took = kDecode + rows * (0.002 + 5e-7 * position);
      longest = std::max(longest, took);
      const StepHeader headers[] = {{.prefill_work = PrefillWork(position, rows)},
                                    {.drafting = peer_decodes ? 1 : 0}};
      pace.OnStep(headers, std::chrono::duration<double>(took));
      rank.scheduler.LimitPrefill(pace.allowance());
    }
    EXPECT_EQ(longest <= kDecode + kBudget, peer_decodes) << longest;
    const int full_steps = 20000 / kStep + 1;
    // The whole prompt takes 140 s.
    EXPECT_LE(rank.steps, peer_decodes ? 140 / (0.7 * kBudget) : full_steps);
  }
}

TEST(PrefillPaceTest, PrefillAdvancesHoweverSlowItIs) {
  ScheduledRank rank;
  rank.scheduler.LimitPrefill(0);
  rank.Send({.prompt = 1000});
  EXPECT_EQ(rank.Run(), StepDivider::kLeastPrefillRows);
}

}  // namespace
}  // namespace conclave::worker
