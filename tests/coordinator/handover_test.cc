// Planned changes of a group's members, and what may overtake them.

#include <algorithm>

#include "tests/coordinator/fake_cluster.h"
#include "tests/status_expectations.h"

namespace conclave::coordinator {
namespace {

// Each as 100 times its layer, plus its number.
std::vector<int> ExpertsOf(const control::Epoch& epoch) {
  std::vector<int> experts;
  for (int layer = 0; layer < epoch.layers_size(); ++layer) {
    for (int expert = 0; expert < epoch.layers(layer).owners_size(); ++expert) {
      if (epoch.layers(layer).owners(expert) != epoch.group_rank()) continue;
      experts.push_back(100 * layer + expert);
    }
  }
  return experts;
}

class HandoverTest : public testing::Test {
 protected:
  FakeCluster& Start(int spare_ranks) {
    cluster_.emplace(4, 4, spare_ranks).Start();
    return *cluster_;
  }

  std::vector<int> Held(int rank) const { return ExpertsOf(cluster_->workers[rank].epoch); }
  std::vector<int> Expected(int rank) const {
    return ExpertsOf(cluster_->workers[rank].preload.coming());
  }

 private:
  std::optional<FakeCluster> cluster_;
};

TEST_F(HandoverTest, TheGroupServesUntilEveryoneHoldsTheNextEpochsExperts) {
  FakeCluster& cluster = Start(1);
  cluster.membership.OnDraining(0);
  for (const int rank : {1, 2, 3}) {
    EXPECT_EQ(cluster.States(), "draining ready ready ready");
    EXPECT_TRUE(cluster.membership.serving() && cluster.membership.TakesRequests(rank));
    EXPECT_TRUE(cluster.membership.CanRun(0) && !cluster.membership.TakesRequests(0));
    EXPECT_TRUE(std::ranges::includes(Expected(rank), Held(rank)));
    EXPECT_TRUE(cluster.Preloaded(rank));
  }
  EXPECT_TRUE(cluster.last(0).has_suspend());
  for (const int rank : {1, 2, 3}) {
    EXPECT_EQ(cluster.epoch(rank), 2);
    EXPECT_EQ(Held(rank), Expected(rank));
  }
}

TEST_F(HandoverTest, ASecondDrainAddsToWhatIsBeingLoaded) {
  FakeCluster& cluster = Start(2);
  cluster.membership.OnDraining(0);
  const std::vector<int> at_first = Expected(3);
  control::Preloaded late;
  late.set_id(cluster.workers[2].preload.id());
  cluster.Preloaded(3);

  cluster.membership.OnDraining(1);
  EXPECT_TRUE(std::ranges::includes(Expected(3), at_first));
  EXPECT_TRUE(Expected(1).empty());
  EXPECT_FALSE(cluster.membership.OnPreloaded(2, late));
  cluster.Preloaded(2);
  EXPECT_EQ(cluster.epoch(2), 1);
  cluster.Preloaded(3);
  EXPECT_EQ(cluster.workers[3].epoch.group_size(), 2);
  EXPECT_EQ(Held(3), Expected(3));
}

TEST_F(HandoverTest, ADrainTooManyCallsItOffWithoutAPause) {
  FakeCluster& cluster = Start(1);
  cluster.membership.OnDraining(0);
  cluster.membership.OnDraining(1);
  EXPECT_TRUE(Expected(3).empty());
  EXPECT_FALSE(cluster.Preloaded(3));
  EXPECT_EQ(cluster.epoch(3), 1);
  EXPECT_TRUE(cluster.membership.group(0).draining());
}

TEST_F(HandoverTest, AFailureCallsItOffWithoutAPause) {
  FakeCluster& cluster = Start(1);
  cluster.membership.OnDraining(0);
  EXPECT_TRUE(cluster.Preloaded(2, "the disk is gone"));
  EXPECT_TRUE(Expected(3).empty());
  EXPECT_TRUE(cluster.membership.CanRun(0));
  EXPECT_EQ(cluster.epoch(3), 1);
  EXPECT_TRUE(cluster.membership.group(0).draining());
}

TEST_F(HandoverTest, ADeathWastesNothingThatWasLoaded) {
  for (const int dead : {0, 1}) {
    FakeCluster& cluster = Start(2);
    cluster.membership.OnDraining(0);
    cluster.membership.Leave(dead);
    EXPECT_FALSE(cluster.Preloaded(3));
    for (const int rank : {2, 3}) {
      EXPECT_EQ(cluster.workers[rank].epoch.group_size(), 3 - dead);
      EXPECT_TRUE(std::ranges::includes(Held(rank), Expected(rank)));
    }
  }
}

TEST_F(HandoverTest, ADrainWaitsForAnEpochThatIsUnderWay) {
  FakeCluster& cluster = Start(2);
  cluster.membership.Leave(3);
  cluster.membership.OnDraining(0);
  EXPECT_TRUE(cluster.last(1).has_epoch());
  cluster.Settle(0);
  EXPECT_EQ(cluster.epoch(1), 2);
  EXPECT_EQ(cluster.last(1).preload().coming().group_size(), 2);
}

TEST_F(HandoverTest, ANewcomerRelievesTheOthersBeforeTheyAdoptAgain) {
  FakeCluster& cluster = Start(1);
  const std::vector<int> at_home = Held(2);
  cluster.membership.Leave(3);
  cluster.Settle(0);
  cluster.membership.OnDraining(0);
  EXPECT_FALSE(cluster.membership.serving());

  cluster.Join(3);
  EXPECT_EQ(Held(2), at_home);
  cluster.Settle(0);
  EXPECT_TRUE(cluster.membership.serving());
  cluster.Settle(0);
  EXPECT_EQ(Held(2), Expected(2));
  EXPECT_FALSE(cluster.membership.CanRun(0));
}

TEST_F(HandoverTest, NobodyReadsForARejoinWhileAnotherRankIsMissing) {
  FakeCluster& cluster = Start(2);
  const std::vector<int> at_home = Held(0);
  for (const int rank : {0, 1}) cluster.membership.Leave(rank);
  cluster.Settle(0);
  const std::array before = {Held(2), Held(3)};
  cluster.Join(0);
  EXPECT_EQ(Held(0), at_home);
  EXPECT_TRUE(std::ranges::includes(before[0], Held(2)));
  EXPECT_TRUE(std::ranges::includes(before[1], Held(3)));
}

TEST_F(HandoverTest, AnAwaitedRankIsNeitherAdoptedNorGivenAway) {
  FakeCluster& cluster = Start(2);
  for (const int rank : {0, 1}) cluster.membership.Leave(rank, /*awaited=*/true);
  FakeWorker standby;
  EXPECT_TRUE(FailsWith(cluster.membership.Join(FakeCluster::Hello(-1), standby), "are taken"));
  cluster.Join(0);
  cluster.membership.ResumeGroups();
  EXPECT_EQ(cluster.States(), "waiting absent waiting waiting");
  cluster.membership.StopAwaiting();
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "ready absent ready ready");
}

TEST(StartTest, LatecomersMayLowerTheContextAndReplacementsMayNot) {
  FakeCluster cluster(4, 2);
  for (const int rank : {0, 1}) cluster.Join(rank);
  cluster.membership.StartWithReadyGroups();
  EXPECT_FALSE(cluster.membership.started());
  cluster.Settle(0);
  cluster.membership.StartWithReadyGroups();
  EXPECT_TRUE(cluster.membership.serving());
  EXPECT_EQ(cluster.membership.max_model_len(), 1000);

  cluster.workers[2].cache_tokens = 640;
  for (const int rank : {2, 3}) cluster.Join(rank);
  EXPECT_EQ(cluster.workers[2].messages.front().welcome().settings().max_model_len(), 0);
  EXPECT_EQ(cluster.membership.max_model_len(), 640);

  cluster.membership.Leave(3);
  cluster.workers[3].cache_tokens = 320;
  cluster.Welcome(3);
  EXPECT_TRUE(FailsWith(cluster.Prepare(3), "the cluster's context is 640"));
}

}  // namespace
}  // namespace conclave::coordinator
