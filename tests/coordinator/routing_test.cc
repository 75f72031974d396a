// Where requests go, and who is blamed, among ranks that run them by the simplest rules.

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <vector>

#include "frontend/requests/request_table.h"
#include "tests/coordinator/fake_cluster.h"
#include "tests/frontend/byte_tokenizer.h"
#include "tests/status_expectations.h"

namespace conclave::coordinator {
namespace {

constexpr int kStep = 512;
constexpr int kSlots = FakeCluster::kMaxSequences;

struct Ask {
  int prompt = 8;
  int output = 1000;
  int shared = 0;     // how many of its first tokens are those of every other prompt that has any
  uint64_t call = 0;  // 0 is one of its own
  std::optional<int> poison;  // the position whose row kills a rank
};

// Each rank runs its oldest requests that fit, a chunk of each in a step. It keeps one copy of what
// they share, and caches nothing.
class World {
 public:
  World(int ranks, int group_size, int cache_tokens = 1 << 20)
      : cluster(ranks, group_size),
        table(cluster.membership, metrics_,
              frontend::Router(ranks, {.block_tokens = 16, .calls_displace = true}),
              {.patience = std::chrono::seconds(10)}),
        cache_tokens_(cache_tokens),
        attempts_(ranks) {
    for (FakeWorker& worker : cluster.workers) worker.cache_tokens = cache_tokens;
    cluster.Start();
  }

  frontend::RequestId Send(const Ask& ask) {
    const frontend::RequestId id = asks_.size() + 1;
    asks_[id] = ask;
    table.Open("", {.call = ask.call > 0 ? ask.call : 1000 + id},
               [this, id](const absl::StatusOr<v1::GenerateReply>& reply) {
                 if (!reply.ok()) failed.insert(id);
                 if (reply.ok()) tokens[id] += reply->token_ids_size();
               },
               {});
    std::vector<int32_t> prompt(ask.prompt, static_cast<int32_t>(1 + id % 100));
    std::fill_n(prompt.begin(), ask.shared, 0);
    table.Start(id, MakeGeneration(std::move(prompt), ask.output));
    return id;
  }

  // With a poisoned row, the `victim` dies in place of the step and is replaced.
  void Step(int count = 1) {
    for (; count > 0; --count) {
      Deliver();
      std::vector<control::StepReport> reports;
      bool poisoned = false;
      auto after = attempts_;
      for (auto& attempts : after) reports.push_back(Compute(attempts, poisoned));
      for (int rank = 0; rank < std::ssize(reports); ++rank) {
        if (!poisoned || rank != victim) Announce(rank, reports[rank]);
      }
      if (poisoned) {
        Kill(victim);
        continue;
      }
      attempts_ = std::move(after);
      for (int rank = 0; rank < std::ssize(reports); ++rank)
        table.OnReport(rank, reports[rank], {});
    }
  }

  void Lose(int rank) {
    ++deaths;
    Deliver();
    attempts_[rank].clear();
    table.OnRankLost(rank, /*died_at_work=*/true);
    cluster.membership.Leave(rank);
    Tick();
  }
  void Replace(int rank) {
    cluster.Join(rank);
    cluster.Settle(rank);
    Tick();
  }
  void Kill(int rank) {
    Lose(rank);
    Replace(rank);
  }
  void Tick() { table.Reassign({}, ""); }

  int RankOf(frontend::RequestId id) {
    Deliver();
    const auto found =
        std::ranges::find_if(attempts_, [&](auto& some) { return some.contains(id); });
    return static_cast<int>(found - attempts_.begin());
  }
  std::vector<int> Counts() {
    Deliver();
    std::vector<int> counts;
    for (const auto& attempts : attempts_) counts.push_back(static_cast<int>(attempts.size()));
    return counts;
  }

 private:
  frontend::RequestMetrics metrics_{"model", {}};

 public:
  FakeCluster cluster;
  frontend::RequestTable table;
  std::map<frontend::RequestId, int> tokens;
  std::set<frontend::RequestId> failed;
  int victim = 0;
  int deaths = 0;
  int submits = 0;

 private:
  struct Attempt {
    control::AttemptId id;
    int length = 0;
    int end = 0;
    int computed = 0;
  };
  using Attempts = std::map<frontend::RequestId, Attempt>;

  static std::unique_ptr<frontend::Generation> MakeGeneration(std::vector<int32_t> prompt,
                                                              int output) {
    frontend::Choice choice{.prompt = std::move(prompt)};
    choice.prompt_blocks = IdsOfBlocks("", choice.prompt, {16});
    choice.decoding.set_max_tokens(output);
    return std::make_unique<frontend::Generation>(std::move(choice), frontend::Bytes());
  }

  void Deliver() {
    for (size_t rank = 0; rank < attempts_.size(); ++rank) {
      for (const auto& message : std::exchange(cluster.workers[rank].messages, {})) {
        if (message.has_abort()) attempts_[rank].erase(message.abort().id().request());
        if (!message.has_submit()) continue;
        const control::Submit& submit = message.submit();
        ++submits;
        attempts_[rank][submit.id().request()] = {
            .id = submit.id(),
            .length = submit.tokens_size(),
            .end = submit.prompt_length() + submit.decoding().max_tokens()};
      }
    }
  }

  void Announce(int rank, const control::StepReport& step) {
    control::StepReport report;
    for (const control::Progress& progress : step.progress()) {
      if (attempts_[rank].at(progress.id().request()).computed > 0) continue;
      *report.add_progress()->mutable_id() = progress.id();
    }
    table.OnReport(rank, report, {});
  }

  control::StepReport Compute(Attempts& attempts, bool& poisoned) const {
    control::StepReport report;
    int free = cache_tokens_;
    int slots = kSlots;
    int held = 0;  // of the shared tokens
    for (const bool begun : {true, false}) {
      for (auto& [id, attempt] : attempts) {
        if ((attempt.computed > 0) != begun) continue;
        const int needed = attempt.length - std::min(held, asks_.at(id).shared);
        if (!begun && (slots == 0 || needed > free)) continue;
        --slots;
        free -= needed;
        held = std::max(held, asks_.at(id).shared);
        report.set_computed_tokens(report.computed_tokens() + 1);
        control::Progress& progress = *report.add_progress();
        *progress.mutable_id() = attempt.id;
        progress.set_position(attempt.length);
        attempt.computed = std::min(attempt.computed + kStep, attempt.length);
        progress.set_computed(attempt.computed);
        poisoned |= asks_.at(id).poison.value_or(attempt.computed) < attempt.computed;
        if (attempt.computed < attempt.length) continue;
        progress.add_tokens('a');
        if (++attempt.length == attempt.end) progress.set_finish_reason(v1::FINISH_REASON_LENGTH);
      }
    }
    std::erase_if(attempts, [&](const auto& entry) {
      const bool ended = entry.second.length == entry.second.end;
      if (ended) free += entry.second.length - 1;
      return ended;
    });
    report.mutable_load()->set_free_cache_tokens(free);
    return report;
  }

  int cache_tokens_;
  std::map<frontend::RequestId, Ask> asks_;
  std::vector<Attempts> attempts_;
};

class RouterTest : public testing::Test {
 protected:
  // Prompts with one `first` token are equal, and others share nothing.
  static std::vector<BlockId> BlocksOf(int32_t first, int length = 320,
                                       std::string_view scope = "") {
    std::vector<int32_t> tokens(length);
    std::iota(tokens.begin(), tokens.end(), first);
    return IdsOfBlocks(scope, tokens, {16});
  }
  void ReportOnDevice(int rank, int32_t first, bool removed = false) {
    control::CacheNews news;
    news.add_device()->set_removed(removed);
    for (const BlockId block : BlocksOf(first)) news.mutable_device(0)->add_blocks(block);
    router_.caches().OnNews(rank, news);
  }
  void ReportInTier(int rank, int32_t first) {
    control::CacheNews news;
    control::CacheNews::Tier& tier = *news.add_tiers();
    for (const BlockId block : BlocksOf(first)) {
      tier.add_blocks(block);
      tier.add_positions(1);
    }
    router_.caches().OnNews(rank, news);
  }
  int Assign(int32_t first, int length = 320, std::string_view scope = "") {
    const frontend::Router::Job job{.id = ++last_id_,
                                    .length = length,
                                    .prefixes = BlocksOf(first, length, scope),
                                    .output_left = 500};
    const frontend::Router::Candidate ranks[] = {{0, 1280, 8, kStep}, {1, 1280, 8, kStep}};
    const int rank = router_.Assign(job, ranks);
    router_.OnProgress(job.id, length, length + 1);
    return rank;
  }
  int AssignAndFinish(int32_t first) {
    const int rank = Assign(first);
    router_.Finish(last_id_);
    return rank;
  }
  frontend::Router& router() { return router_; }

 private:
  frontend::Router router_{2, {.block_tokens = 16}};
  frontend::RequestId last_id_ = 0;
};

TEST_F(RouterTest, UnrelatedRequestsGoToTheLeastLoadedRankOrElseTakeTurns) {
  EXPECT_EQ(AssignAndFinish(1), 0);
  EXPECT_EQ(Assign(2), 1);
  EXPECT_EQ(AssignAndFinish(3), 0);
  EXPECT_EQ(AssignAndFinish(4), 0);
}

TEST_F(RouterTest, APrefixDrawsRequestsUntilItsRankIsBusy) {
  std::vector<int> ranks(3);
  for (int& rank : ranks) rank = Assign(1);
  EXPECT_EQ(ranks, (std::vector{0, 0, 1}));
}

TEST_F(RouterTest, APrefixDrawsNoRequestOfAnotherScope) {
  EXPECT_EQ(Assign(1, 320, "one"), 0);
  EXPECT_EQ(Assign(1, 320, "one"), 0);
  EXPECT_EQ(Assign(1, 640, "two"), 1);
}

TEST_F(RouterTest, ForgetsALostRanksCache) {
  ReportOnDevice(0, 1);
  EXPECT_EQ(AssignAndFinish(1), 0);
  EXPECT_EQ(AssignAndFinish(1), 0);
  router().ForgetCache(0);
  EXPECT_EQ(AssignAndFinish(1), 1);
}

TEST_F(RouterTest, ARankHasWhatItReportsAndNotWhatItWasSent) {
  EXPECT_EQ(AssignAndFinish(1), 0);
  EXPECT_EQ(AssignAndFinish(1), 1);
  ReportOnDevice(1, 1);
  for (int32_t other = 2; other < 42; ++other) AssignAndFinish(other);
  EXPECT_EQ(AssignAndFinish(1), 1);
  ReportOnDevice(1, 1, /*removed=*/true);
  EXPECT_EQ(AssignAndFinish(1), 0);
}

TEST_F(RouterTest, ALowerTierBeatsComputingAndTheDeviceBeatsBoth) {
  ReportInTier(1, 1);
  EXPECT_EQ(AssignAndFinish(1), 1);
  EXPECT_EQ(AssignAndFinish(1), 1);
  ReportOnDevice(0, 1);
  EXPECT_EQ(AssignAndFinish(1), 0);
  EXPECT_EQ(AssignAndFinish(1), 0);
}

TEST(RoutingTest, APrefixDrawsRequestsOnlyToARankThatHasRoom) {
  World world(2, 1);
  control::CacheNews news;
  news.add_device();
  for (const BlockId block : IdsOfBlocks("", std::vector<int32_t>(9000), {16}))
    news.mutable_device(0)->add_blocks(block);
  world.table.OnCacheNews(0, news);
  for (int sent = 0; sent < kSlots; ++sent)
    world.Send({.prompt = 9010, .output = 5, .shared = 9000});
  EXPECT_EQ(world.Counts(), (std::vector{kSlots, 0}));
  EXPECT_EQ(world.RankOf(world.Send({.prompt = 9010, .shared = 9000})), 1);
}

TEST(RoutingTest, ARequestAvoidsTheMostTokensAndNotTheMostRequests) {
  World world(2, 1);
  const frontend::RequestId long_one = world.Send({.prompt = 20000});
  world.Step();
  for (int sent = 0; sent < kSlots; ++sent) EXPECT_EQ(world.RankOf(world.Send({})), 1);
  EXPECT_EQ(world.RankOf(long_one), 0);
}

TEST(RoutingTest, WhatWaitsForASlotOrForCacheMovesToAReplacement) {
  for (const int prompt : {8, 1500}) {
    World world(2, 1, /*cache_tokens=*/4000);
    const int each = prompt == 8 ? kSlots : 2;
    for (int sent = 0; sent < 2 * each; ++sent) world.Send({.prompt = prompt, .output = 100});
    world.Step(4);
    world.Lose(1);
    EXPECT_EQ(world.Counts(), (std::vector{2 * each, 0}));
    world.Replace(1);
    EXPECT_EQ(world.Counts(), (std::vector{each, each}));
  }
}

TEST(RoutingTest, WhatWaitsMovesToARankThatHasRoomOnlyBecauseItHoldsThePrefix) {
  World world(2, 1, /*cache_tokens=*/4000);
  world.Lose(1);
  for (int sent = 0; sent < 2 * kSlots; ++sent) {
    world.Send({.prompt = 3010, .output = 100, .shared = 3000});
  }
  world.Step();
  world.Replace(1);
  for (int tick = 0; tick < 5; ++tick) {
    world.Step();
    world.Tick();
  }
  EXPECT_EQ(world.Counts(), (std::vector{kSlots, kSlots}));
  EXPECT_EQ(world.submits, 3 * kSlots);
}

TEST(RoutingTest, WhatWaitsMovesAsSoonAsAnotherRankFinishes) {
  World world(2, 1);
  std::vector<frontend::RequestId> on_second;
  for (int sent = 0; sent < 4 * kSlots; ++sent) {
    const frontend::RequestId id = world.Send({});
    if (world.RankOf(id) == 1) on_second.push_back(id);
  }
  world.Step();
  for (const frontend::RequestId id : on_second) world.table.Cancel(id);
  world.Step();
  EXPECT_EQ(world.Counts(), (std::vector{kSlots, kSlots}));
}

TEST(RoutingTest, ALongPromptThatWaitsBehindAnotherMovesToAnIdleRank) {
  World world(2, 1);
  world.Lose(1);
  world.Send({.prompt = 20000});
  world.Send({.prompt = 20000});
  world.Replace(1);
  EXPECT_EQ(world.Counts(), (std::vector{1, 1}));
}

TEST(RoutingTest, AShortPromptStaysBesideALargeOneThatWaitsForRoom) {
  World world(2, 1, /*cache_tokens=*/4000);
  for (int sent = 0; sent < 4; ++sent) {
    world.Send({.prompt = 2500});
    world.Step(5);
  }
  world.Send({});
  for (int tick = 0; tick < 10; ++tick) world.Tick();
  world.Step();
  EXPECT_EQ(world.submits, 5);
}

TEST(RoutingTest, AmongFullRanksARequestGoesWhereALargeCallWillGiveWay) {
  World world(2, 1);
  world.Lose(1);
  for (int sent = 0; sent < kSlots; ++sent) world.Send({});
  world.Step();
  world.Replace(1);
  for (int sent = 0; sent < kSlots; ++sent) world.Send({.prompt = 5000, .call = 1});
  EXPECT_EQ(world.RankOf(world.Send({})), 1);

  // Choices that only queue on the first rank have no slot to give.
  for (int sent = 0; sent < 2; ++sent) EXPECT_EQ(world.RankOf(world.Send({.call = 1})), 0);
  world.Step();
  EXPECT_EQ(world.RankOf(world.Send({})), 1);
}

TEST(RoutingTest, NoRequestGoesToACacheThatCouldNotHoldItAlone) {
  World world(2, 1);
  world.Lose(1);
  world.cluster.workers[1].cache_tokens = 2000;
  for (int sent = 0; sent <= kSlots; ++sent) world.Send({.output = 3000});
  world.Replace(1);
  EXPECT_EQ(world.Counts(), (std::vector{kSlots + 1, 0}));
  world.Lose(0);
  EXPECT_EQ(world.table.unassigned_count(), kSlots + 1);
}

TEST(BlameTest, APromptThatAdvancesOutlivesAnyNumberOfDeaths) {
  World world(2, 2);
  const frontend::RequestId id = world.Send({.prompt = 100 * kStep, .output = 1});
  const auto kill_after = [&](int steps, bool own) {
    world.Step(steps);
    world.Kill(own ? world.RankOf(id) : 1 - world.RankOf(id));
  };
  for (int steps = 1; steps < 20; ++steps) kill_after(steps, /*own=*/true);
  for (int death = 0; death < 40; ++death) kill_after(1, /*own=*/false);
  world.Step(60);
  EXPECT_EQ(world.tokens[id], 1);
}

TEST(BlameTest, ARequestThatOnlyWaitsIsNotBlamed) {
  World world(1, 1);
  for (int sent = 0; sent <= kSlots; ++sent) world.Send({});
  for (int death = 0; death < 10; ++death) {
    world.Step(20);
    world.Kill(0);
  }
  EXPECT_TRUE(world.failed.empty());
}

TEST(BlameTest, ACulpritThatHadToWaitIsFoundAllTheSame) {
  for (const int victim : {0, 1}) {
    World world(2, 2);
    world.victim = victim;
    for (int sent = 0; sent < 2 * kSlots; ++sent) world.Send({.output = 20 + 30 * sent});
    const frontend::RequestId culprit = world.Send({.poison = 0});
    world.Step(400);
    EXPECT_EQ(world.failed, std::set{culprit});
    EXPECT_LE(world.deaths, 7);
  }
}

TEST(BlameTest, APromptThatGetsNoFurtherInFiveAttemptsIsGivenUp) {
  World world(1, 1);
  world.Send({.prompt = 100 * kStep});
  for (const int steps : {9, 3, 9, 1, 6}) {
    EXPECT_TRUE(world.failed.empty());
    world.Step(steps);
    world.Kill(0);
  }
  EXPECT_EQ(world.failed.size(), 1);
}

// The poison is in the first step, deep in the prompt, or in the output.
TEST(BlameTest, OneCulpritAmongManyIsFoundInLogarithmicallyFewDeaths) {
  constexpr int kRanks = 16;
  constexpr int kRequests = kRanks * kSlots;
  for (const int poison : {0, 3 * kStep, 4 * kStep + 20}) {
    for (int culprit = 1; culprit <= kRequests; culprit += 5) {
      World world(kRanks, kRanks);
      world.victim = culprit % kRanks;
      for (int id = 1; id <= kRequests; ++id) {
        world.Send({.prompt = id == culprit ? 4 * kStep : 8,
                    .output = 60,
                    .poison = id == culprit ? std::optional(poison) : std::nullopt});
      }
      world.Step(300);
      EXPECT_EQ(world.failed,
                std::set<frontend::RequestId>{static_cast<frontend::RequestId>(culprit)});
      EXPECT_LE(world.deaths, 4 + std::bit_width(static_cast<unsigned>(kRequests)));
      EXPECT_EQ(std::ranges::count(world.tokens, 60, [](auto entry) { return entry.second; }),
                kRequests - 1);
    }
  }
}

TEST(BlameTest, NewRequestsDoNotHideTheCulprit) {
  World world(4, 4);
  const frontend::RequestId culprit = world.Send({.poison = 0});
  for (int step = 0; step < 12; ++step) {
    world.Send({.output = 10});
    world.Send({.output = 10});
    world.Step();
  }
  world.Step(100);
  EXPECT_EQ(world.failed, std::set{culprit});
  EXPECT_LE(world.deaths, 6);
  EXPECT_EQ(world.tokens.size(), 24);
}

}  // namespace
}  // namespace conclave::coordinator
