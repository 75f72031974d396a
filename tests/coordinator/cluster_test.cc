#include <algorithm>

#include "tests/coordinator/fake_cluster.h"
#include "tests/status_expectations.h"

namespace conclave::coordinator {
namespace {

int Spread(const std::vector<int>& shares) {
  return std::ranges::max(shares) - std::ranges::min(shares);
}

TEST(PlacementTest, GivesNeighbouringExpertsInSharesThatDifferByOneAtMost) {
  const std::vector<int> experts = {7, 0, 7, 7, 2, 128, 7};
  for (int ranks = 1; ranks <= 10; ++ranks) {
    const LayerPlacements layers = PlaceExpertsEvenly(ModelWithExperts(experts), ranks);
    ASSERT_EQ(layers.size(), experts.size());
    std::vector<int> totals(ranks);
    for (int layer = 0; layer < layers.size(); ++layer) {
      EXPECT_EQ(layers[layer].owners_size(), experts[layer]);
      EXPECT_TRUE(std::ranges::is_sorted(layers[layer].owners()));
      std::vector<int> shares(ranks);
      for (const int owner : layers[layer].owners()) {
        ++shares.at(owner);
        ++totals.at(owner);
      }
      EXPECT_LE(Spread(shares), 1);
    }
    EXPECT_LE(Spread(totals), 1);
  }
}

TEST(MembershipTest, GrantsAPreferredRankOnlyIfItIsVacant) {
  FakeCluster cluster(3, 3);
  Membership& membership = cluster.membership;
  EXPECT_EQ(membership.Join(FakeCluster::Hello(2), cluster.workers[2]).value(), 2);
  EXPECT_EQ(membership.Join(FakeCluster::Hello(2), cluster.workers[0]).value(), 0);
  EXPECT_EQ(membership.Join(FakeCluster::Hello(99), cluster.workers[1]).value(), 1);
  FakeWorker spare;
  EXPECT_TRUE(FailsWith(membership.Join(FakeCluster::Hello(0), spare), "all 3 ranks are taken"));
  EXPECT_TRUE(FailsWith(membership.Join({}, spare), "protocol 0"));
  EXPECT_TRUE(spare.messages.empty());
}

TEST(MembershipTest, KeepsAHostsWorkersInOneGroupWhateverTheOrderOfArrival) {
  FakeCluster cluster(8, 4);
  std::string hosts_by_rank(8, ' ');
  for (const char host : std::string_view("abcdabcd")) {
    control::Hello hello = FakeCluster::Hello(-1);
    hello.set_host(std::string(1, host));
    hosts_by_rank[cluster.membership.Join(hello, cluster.workers[0]).value()] = host;
  }
  EXPECT_EQ(hosts_by_rank, "acacbdbd");
}

TEST(MembershipTest, EachPhaseWaitsForTheWholeGroupAndServingForEveryGroup) {
  FakeCluster cluster(4, 2);
  cluster.Join(2);
  EXPECT_TRUE(cluster.last(2).has_welcome());
  cluster.Join(3);
  EXPECT_EQ(cluster.last(2).epoch().group_rank(), 0);
  EXPECT_EQ(cluster.last(3).epoch().group_rank(), 1);
  EXPECT_EQ(cluster.last(3).epoch().incarnation(), 77);

  cluster.Loaded(3, 1);
  EXPECT_TRUE(cluster.last(3).has_epoch());
  cluster.Loaded(2, 1);
  ASSERT_EQ(cluster.last(3).connect().rendezvous_size(), 2);
  EXPECT_EQ(cluster.last(3).connect().rendezvous(0), "address 2");
  cluster.Ready(2, 1);
  EXPECT_FALSE(cluster.membership.CanRun(2));
  cluster.Ready(3, 1);
  EXPECT_TRUE(cluster.membership.CanRun(2));
  EXPECT_FALSE(cluster.membership.serving());

  cluster.Join(0);
  cluster.Join(1);
  cluster.Settle(0);
  EXPECT_TRUE(cluster.membership.serving());
}

TEST(MembershipTest, WithNoSpareALostRankSuspendsOnlyItsGroupUntilItIsReplaced) {
  FakeCluster cluster(4, 2);
  cluster.Start();
  cluster.membership.Leave(1);
  cluster.membership.ResumeGroups();
  EXPECT_TRUE(cluster.last(0).has_suspend());
  EXPECT_FALSE(cluster.membership.CanRun(0));
  EXPECT_TRUE(cluster.last(2).has_connect());
  EXPECT_TRUE(cluster.membership.serving());
  EXPECT_EQ(cluster.membership.Describe().ranks(0).state(), "waiting");
  EXPECT_EQ(cluster.membership.Describe().ranks(1).state(), "absent");

  cluster.Join(1);
  EXPECT_EQ(cluster.epoch(0), 3);
  cluster.Settle(0);
  EXPECT_TRUE(cluster.membership.CanRun(1));
}

TEST(MembershipTest, IgnoresWhatIsSaidOfAnEarlierEpoch) {
  FakeCluster cluster(2, 2);
  cluster.Start();
  EXPECT_EQ(cluster.Interrupt(0, 1), 0);
  EXPECT_EQ(cluster.Interrupt(1, 1), -1);
  cluster.membership.ResumeGroups();

  EXPECT_EQ(cluster.Interrupt(1, 1), -1);
  for (const int rank : {0, 1}) cluster.Loaded(rank, 1);
  EXPECT_TRUE(cluster.last(0).has_epoch());
  for (const int rank : {0, 1}) cluster.Loaded(rank, 2);
  for (const int rank : {0, 1}) cluster.Ready(rank, 1);
  EXPECT_FALSE(cluster.membership.serving());
  for (const int rank : {0, 1}) cluster.Ready(rank, 2);
  EXPECT_TRUE(cluster.membership.serving());
}

TEST(MembershipTest, CountsTheEpochsInARowThatNeverBecameReady) {
  FakeCluster cluster(2, 2);
  cluster.Join(0);
  cluster.Join(1);
  for (const int failures : {1, 2}) {
    EXPECT_EQ(cluster.Interrupt(0, cluster.epoch(0)), failures);
    for (int tick = 0; tick < failures; ++tick) {
      EXPECT_TRUE(cluster.last(0).has_suspend());
      cluster.membership.ResumeGroups();
    }
  }
  cluster.Settle(0);
  EXPECT_EQ(cluster.Interrupt(0, cluster.epoch(0)), 0);
}

TEST(MembershipTest, TheSmallestCacheLimitsTheContextAndBindsReplacements) {
  FakeCluster cluster(2, 1);
  cluster.workers[1].cache_tokens = 640;
  cluster.Start();
  EXPECT_EQ(cluster.membership.max_model_len(), 640);
  cluster.membership.Leave(0);
  FakeWorker replacement;
  ASSERT_TRUE(IsOk(cluster.membership.Join(FakeCluster::Hello(0), replacement)));
  EXPECT_EQ(replacement.messages.front().welcome().settings().max_model_len(), 640);
}

}  // namespace
}  // namespace conclave::coordinator
