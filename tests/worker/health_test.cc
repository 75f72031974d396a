#include <thread>

#include "kernels/device_watch.h"
#include "tests/status_expectations.h"
#include "worker/health/peer_probe.h"
#include "worker/health/pulse.h"

namespace conclave::worker {
namespace {

using std::chrono::seconds;

// How many looks, a second apart, it takes to find a stall, or 0 if a hundred find none.
int LooksUntilStall(Pace pace, bool computes, bool beats, bool gpu_stuck = false) {
  StallDetector detector({.blocked = seconds(3), .beatless = seconds(20)});
  Pulse pulse;
  pulse.Begin(pace);
  detector.Look(pulse, {}, gpu_stuck, {});
  for (int look = 1; look <= 100; ++look) {
    if (beats && look % 19 == 0) pulse.Beat();
    if (detector.Look(pulse, seconds(computes ? look : 0), gpu_stuck, seconds(1))) return look;
  }
  return 0;
}

TEST(StallDetectorTest, ABlockedThreadIsFoundSoonAndABusyOneLate) {
  EXPECT_EQ(LooksUntilStall(Pace::kPrompt, /*computes=*/false, /*beats=*/false), 3);
  EXPECT_EQ(LooksUntilStall(Pace::kPrompt, /*computes=*/true, /*beats=*/false), 20);
  EXPECT_EQ(LooksUntilStall(Pace::kSlow, /*computes=*/false, /*beats=*/false), 20);
}

TEST(StallDetectorTest, LongWorkIsNoStall) {
  EXPECT_EQ(LooksUntilStall(Pace::kPrompt, /*computes=*/true, /*beats=*/true), 0);
  EXPECT_EQ(LooksUntilStall(Pace::kSlow, /*computes=*/false, /*beats=*/true), 0);
  EXPECT_EQ(LooksUntilStall(Pace::kUnwatched, /*computes=*/false, /*beats=*/false), 0);
}

TEST(StallDetectorTest, AStuckGpuIsFoundSoonThoughItsThreadSpinsButNotAtStartUp) {
  EXPECT_EQ(LooksUntilStall(Pace::kSlow, /*computes=*/true, /*beats=*/true, /*gpu_stuck=*/true), 3);
  EXPECT_EQ(
      LooksUntilStall(Pace::kUnwatched, /*computes=*/true, /*beats=*/false, /*gpu_stuck=*/true), 0);
}

TEST(DeviceWatchTest, AWaitIsStuckOnlyWhileTheCardPassesNoMark) {
  using Activity = kernels::DeviceWatch::Activity;
  kernels::DeviceWatch watch;
  uint32_t mark = 0;
  watch.Attach(&mark);
  EXPECT_EQ(watch.Look(), Activity::kIdle);
  {
    const kernels::DeviceWatch::Call wait(watch);
    EXPECT_EQ(watch.Look(), Activity::kStuck);
    ++mark;
    EXPECT_EQ(watch.Look(), Activity::kAdvancing);
    EXPECT_EQ(watch.Look(), Activity::kStuck);
  }
  EXPECT_EQ(watch.Look(), Activity::kAdvancing);
  EXPECT_EQ(watch.Look(), Activity::kIdle);
}

class PeerProbeTest : public testing::Test {
 protected:
  static constexpr int kPatience = 4;

  PeerProbeTest() { prober_->SetPeers({address_}); }

  // Beats until the prober's verdict is `unreachable`, and returns how often, or 0 if it never is.
  int BeatsUntil(bool unreachable, bool peer_answers) {
    for (int beat = 1; beat <= 5 * kPatience; ++beat) {
      if (peer_answers) peer_->Beat();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      if ((prober_->Beat() == std::vector{address_}) == unreachable) return beat;
    }
    return 0;
  }

  std::unique_ptr<PeerProbe> prober_ = PeerProbe::Listen("127.0.0.1", kPatience).value();
  std::unique_ptr<PeerProbe> peer_ = PeerProbe::Listen("localhost", kPatience).value();
  const std::string address_ = peer_->address();
};

TEST_F(PeerProbeTest, APeerIsUnreachableOnlyWhileItIsSilent) {
  EXPECT_EQ(BeatsUntil(/*unreachable=*/true, /*peer_answers=*/true), 0);
  EXPECT_EQ(BeatsUntil(/*unreachable=*/true, /*peer_answers=*/false), kPatience);
  EXPECT_GT(BeatsUntil(/*unreachable=*/false, /*peer_answers=*/true), 0);
}

TEST_F(PeerProbeTest, ADeadPeerGetsTheSamePatienceAndIsForgottenOnRequest) {
  peer_.reset();
  EXPECT_EQ(BeatsUntil(/*unreachable=*/true, /*peer_answers=*/false), kPatience);
  prober_->SetPeers({"not an address"});
  EXPECT_TRUE(prober_->Beat().empty());
}

}  // namespace
}  // namespace conclave::worker
