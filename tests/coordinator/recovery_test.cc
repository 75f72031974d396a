// Who takes part in a group's next epoch, and with which experts.

#include <algorithm>
#include <random>
#include <set>

#include "base/arithmetic.h"
#include "coordinator/cluster/roster.h"
#include "tests/coordinator/fake_cluster.h"
#include "tests/status_expectations.h"

namespace conclave::coordinator {
namespace {

// Checks one layer's move from `before` to `after`, for a group that has been as small as `fewest`.
void ExpectFairMove(const control::Epoch::LayerPlacement& home,
                    const control::Epoch::LayerPlacement& before,
                    const control::Epoch::LayerPlacement& after, const std::set<int>& members,
                    int fewest) {
  for (int expert = 0; expert < home.owners_size(); ++expert) {
    const int owner = after.owners(expert);
    ASSERT_TRUE(members.contains(owner));
    if (members.contains(home.owners(expert))) {
      ASSERT_EQ(owner, home.owners(expert));
    } else if (members.contains(before.owners(expert))) {
      ASSERT_EQ(owner, before.owners(expert)) << "only orphans may move";
    }
    ASSERT_LE(std::ranges::count(after.owners(), owner),
              DivideRoundingUp(home.owners_size(), fewest));
  }
}

TEST(PlacementTest, InAnyOrderOfLossesAndReturnsNoRankExceedsItsReserve) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const int size = 2 + static_cast<int>(random() % 8);
    const int fewest = 1 + static_cast<int>(random() % (size - 1));
    const LayerPlacements home = PlaceExpertsEvenly(ModelWithExperts({7, 0, 32, 3}), size);
    LayerPlacements placement = home;
    std::set<int> members;
    for (int rank = 0; rank < size; ++rank) members.insert(rank);
    for (int event = 0; event < 30; ++event) {
      const int rank = static_cast<int>(random() % size);
      if (!members.insert(rank).second && std::ssize(members) > fewest) members.erase(rank);
      const LayerPlacements next =
          PlaceOnMembers(home, placement, std::vector(members.begin(), members.end()));
      for (int layer = 0; layer < home.size(); ++layer) {
        ASSERT_NO_FATAL_FAILURE(
            ExpectFairMove(home[layer], placement[layer], next[layer], members, fewest));
      }
      placement = next;
    }
  }
}

TEST(RosterTest, AWorkerWithLessRoomDoesNotStopThoseThatHaveEnough) {
  EXPECT_EQ(ChooseMembers({{.seat = 0, .spare_ranks = 2}, {.seat = 2}}, 3), std::vector{0});
}

TEST(RecoveryTest, SurvivorsAreRenumberedAndShareTheOrphans) {
  FakeCluster cluster(3, 3, /*spare_ranks=*/1);
  cluster.Start();
  EXPECT_EQ(cluster.membership.Describe().groups(0).spare_ranks(), 1);
  cluster.membership.Leave(0);
  const control::Epoch& epoch = cluster.workers[2].epoch;
  EXPECT_EQ(epoch.group_size(), 2);
  EXPECT_EQ(epoch.group_rank(), 1);
  // At home the first layer is 0, 0, 1, 1, 2.
  const auto& owners = epoch.layers(0).owners();
  EXPECT_EQ(std::vector(owners.begin(), owners.end()), (std::vector{0, 1, 0, 0, 1}));
  cluster.Settle(1);
  EXPECT_EQ(cluster.States(), "absent ready ready");
  EXPECT_EQ(cluster.membership.Describe().groups(0).spare_ranks(), 0);
}

TEST(RecoveryTest, AReplacementLoadsWhileTheGroupServes) {
  FakeCluster cluster(2, 2, /*spare_ranks=*/1);
  cluster.Start();
  cluster.membership.Leave(1);
  cluster.Settle(0);
  cluster.Welcome(1);
  cluster.membership.ResumeGroups();
  EXPECT_EQ(cluster.States(), "ready loading");
  EXPECT_EQ(cluster.last(1).welcome().home().group_rank(), 1);
  // One that dies while it loads disturbs nobody.
  cluster.membership.Leave(1);
  EXPECT_TRUE(cluster.membership.CanRun(0));
  cluster.Join(1);
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "ready ready");
}

TEST(RecoveryTest, ASecondLossDuringRecoveryIsSurvivedOrWaitedOut) {
  for (const int spare_ranks : {1, 2}) {
    FakeCluster cluster(3, 3, spare_ranks);
    cluster.Start();
    cluster.membership.Leave(0);
    cluster.Loaded(2, cluster.epoch(2));
    cluster.membership.Leave(1);
    cluster.Settle(2);
    EXPECT_EQ(cluster.States(), spare_ranks == 2 ? "absent absent ready" : "absent absent waiting");
    cluster.Join(0);
    cluster.Settle(0);
    EXPECT_EQ(cluster.States(), "ready absent ready");
  }
}

TEST(RecoveryTest, ASurvivorThatCannotAdoptIsNotAskedAgainUntilTheNextLoss) {
  FakeCluster cluster(2, 2, /*spare_ranks=*/1);
  cluster.Start();
  cluster.membership.Leave(1);
  cluster.Interrupt(0, cluster.epoch(0), /*cannot_adopt=*/true);
  for (int tick = 0; tick < 3; ++tick) cluster.membership.ResumeGroups();
  EXPECT_TRUE(cluster.last(0).has_suspend());
  cluster.Join(1);
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "ready ready");
  cluster.membership.Leave(1);
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "ready absent");
}

TEST(RecoveryTest, TheRankWithTheMostBrokenLinksIsLeftOutUntilTheyMend) {
  FakeCluster cluster(3, 3, /*spare_ranks=*/1);
  cluster.Start();
  // The first report alone points at the wrong rank.
  cluster.CannotReach(0, {1});
  cluster.CannotReach(0, {1, 2});
  cluster.CannotReach(2, {0});
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "unreachable ready ready");
  EXPECT_TRUE(cluster.last(0).has_suspend());
  cluster.CannotReach(0, {});
  EXPECT_TRUE(cluster.membership.CanRun(1));
  cluster.CannotReach(2, {});
  cluster.Settle(0);
  EXPECT_EQ(cluster.States(), "ready ready ready");
}

TEST(RecoveryTest, ANewcomerThatCannotReachTheGroupDoesNotDisturbIt) {
  FakeCluster cluster(2, 2, /*spare_ranks=*/1);
  cluster.Start();
  cluster.membership.Leave(0);
  cluster.Settle(1);
  cluster.Welcome(0);
  cluster.CannotReach(0, {1});
  ASSERT_TRUE(IsOk(cluster.Prepare(0)));
  EXPECT_EQ(cluster.States(), "unreachable ready");
}

TEST(RecoveryTest, ADrainingRankTakesPartOnlyWhileItIsNeeded) {
  FakeCluster cluster(3, 3, /*spare_ranks=*/1);
  cluster.Start();
  cluster.membership.OnDraining(0);
  cluster.Settle(0);
  EXPECT_FALSE(cluster.membership.CanRun(0));
  EXPECT_TRUE(cluster.membership.serving());
  cluster.membership.OnDraining(1);
  cluster.Settle(0);
  EXPECT_TRUE(cluster.membership.CanRun(0));
  EXPECT_FALSE(cluster.membership.serving());
}

TEST(RecoveryTest, OnlyAClusterThatStopsWaitingStartsIncomplete) {
  FakeCluster cluster(4, 2, /*spare_ranks=*/1);
  cluster.Join(0);
  cluster.membership.ResumeGroups();
  EXPECT_TRUE(cluster.last(0).has_welcome());
  cluster.membership.StopWaitingForAbsentRanks();
  cluster.Settle(0);
  EXPECT_TRUE(cluster.membership.serving());
}

TEST(RecoveryTest, AWorkerThatDoesNotSuitItsGroupIsToldWhy) {
  FakeCluster cluster(2, 2, /*spare_ranks=*/1);
  cluster.Start();
  cluster.membership.Leave(1);
  control::Hello hello = FakeCluster::Hello(1);
  hello.mutable_last_epoch()->set_incarnation(FakeCluster::kIncarnation);
  hello.mutable_last_epoch()->set_number(1);
  EXPECT_TRUE(FailsWith(cluster.membership.Join(hello, cluster.workers[1]), "from epoch 1"));

  cluster.Welcome(1);
  cluster.workers[1].cache_tokens = 640;
  EXPECT_TRUE(FailsWith(cluster.Prepare(1), "640 tokens, and the cluster's context is 1000"));
}

TEST(RecoveryTest, AGroupTakesTheStepsOfItsTightestMember) {
  FakeCluster cluster(2, 2, /*spare_ranks=*/1);
  cluster.workers[1].step_tokens = 256;
  cluster.Start();
  EXPECT_EQ(cluster.workers[0].epoch.max_step_tokens(), 256);
  cluster.membership.Leave(1);
  EXPECT_EQ(cluster.workers[0].epoch.max_step_tokens(), 512);
}

TEST(RecoveryTest, AGroupIsStuckOnlyWhileNoGpuOfItAdvances) {
  FakeCluster cluster(2, 2);
  cluster.Start();
  const auto is_stuck_with = [&](control::GpuActivity first, control::GpuActivity second) {
    control::Heartbeat heartbeat;
    heartbeat.set_gpu(first);
    cluster.membership.OnHeartbeat(0, heartbeat);
    heartbeat.set_gpu(second);
    cluster.membership.OnHeartbeat(1, heartbeat);
    return cluster.membership.group(0).IsStuck();
  };
  EXPECT_FALSE(is_stuck_with(control::GPU_ACTIVITY_IDLE, control::GPU_ACTIVITY_IDLE));
  EXPECT_FALSE(is_stuck_with(control::GPU_ACTIVITY_STUCK, control::GPU_ACTIVITY_ADVANCING));
  EXPECT_TRUE(is_stuck_with(control::GPU_ACTIVITY_STUCK, control::GPU_ACTIVITY_IDLE));
  EXPECT_TRUE(is_stuck_with(control::GPU_ACTIVITY_STUCK, control::GPU_ACTIVITY_STUCK));
  cluster.membership.Interrupt(0);
  EXPECT_FALSE(cluster.membership.group(0).IsStuck());
  EXPECT_FALSE(cluster.membership.serving());
}

}  // namespace
}  // namespace conclave::coordinator
