#include <latch>
#include <random>

#include "tests/gpu/exchange_group.h"

namespace conclave::worker {
namespace {

constexpr int kExperts = 8;
constexpr int kPerRow = 3;
constexpr int kMaxRows = 150;  // more than a warp sorts at once
constexpr uint64_t kAlwaysPadded = 1 << 30;
// A fault in a test that has this shows as one that never ends.
constexpr std::chrono::hours kNoDeadline{1};

// In the second layer the last rank has no expert.
GroupSpec ThreeRanks(NcclExchangeOptions options = {.max_padded_bytes = kAlwaysPadded}) {
  return {.limits = {3, kMaxRows, kPerRow, /*width=*/11},
          .placement = {{0, 0, 0, 1, 1, 2, 2, 2}, {1, 0, 1, 0, 1, 0, 1, 1}},
          .options = std::move(options)};
}

GroupSpec ThreeMachinesOfTwo(NcclExchangeOptions options = {.max_padded_bytes = kAlwaysPadded}) {
  return {.limits = {6, kMaxRows, kPerRow, /*width=*/16},
          .placement = {{5, 4, 3, 2, 1, 0, 3, 4}, {1, 0, 1, 5, 1, 2, 2, 3}},
          .options = std::move(options),
          .machines = 3};
}

GroupSpec Apart(GroupSpec spec) {
  spec.machines = spec.limits.group_size;
  return spec;
}

// Small whole numbers, so that bfloat16 and sums in any order are exact. A row may name one expert
// twice, as a routing table can.
Tokens RandomTokens(const GroupSpec& spec, int count, int padding, std::minstd_rand& random,
                    int experts = kExperts) {
  Tokens tokens;
  for (int row = 0; row < count + padding; ++row) {
    for (int column = 0; column < spec.limits.width; ++column) {
      tokens.values.push_back(random() % 6);
    }
    for (int choice = 0; choice < kPerRow; ++choice) {
      tokens.experts.push_back(row < count ? static_cast<int32_t>(random() % experts)
                                           : kernels::kElsewhere);
      tokens.weights.push_back(1 + random() % 2);
    }
  }
  return tokens;
}

std::vector<float> Combined(const Tokens& tokens) {
  std::vector<float> sums(tokens.values.size());
  for (size_t index = 0; index < tokens.experts.size(); ++index) {
    const size_t width = sums.size() * kPerRow / tokens.experts.size();
    const size_t first = index / kPerRow * width;
    const float factor = tokens.weights[index] * static_cast<float>(tokens.experts[index] + 1);
    for (size_t at = first; at < first + width; ++at) sums[at] += factor * tokens.values[at];
  }
  return sums;
}

void BeginStep(Rank& rank, Communicator& own, int rows) {
  rank.exchange->BeginStep(own.ExchangeHeaders({.token_count = rows}).value());
}

// Records layers of one row that chooses no expert, so that they do nothing but exchange.
absl::StatusOr<std::unique_ptr<kernels::CudaGraph>> RecordLayers(
    const GroupSpec& spec, Rank& rank, int count, const std::function<void()>& before_each = [] {},
    int layer = 0) {
  std::minstd_rand random(1);
  const MoeCall call = rank.Prepare(layer, RandomTokens(spec, 0, 1, random));
  const kernels::Rows sums = rank.Zeros(1);
  return rank.device().Capture([&]() -> absl::Status {
    for (int done = 0; done < count; ++done) {
      before_each();
      RETURN_IF_ERROR(rank.exchange->Dispatch(call));
      RETURN_IF_ERROR(rank.exchange->Receive(call).status());
      RETURN_IF_ERROR(rank.exchange->Combine(call, call.rows, 1, sums));
    }
    return absl::OkStatus();
  });
}

class NcclExchangeTest : public testing::Test {
 protected:
  NcclExchangeTest() {
    setenv("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", "0", 1);
    setenv("CONCLAVE_CUDA_HOST_FROZEN_PROXIES", "1", 1);
  }
};

void ExpectDirectResults(const GroupSpec& spec) {
  OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
    std::minstd_rand random(1 + own.rank());
    // Every set of idle ranks among three comes up.
    for (int step = 0; step < 8; ++step) {
      const bool idle = (step >> own.rank() % 3 & 1) != 0;
      const int count = idle ? 0 : (step == 3 ? kMaxRows - 2 : 1 + static_cast<int>(random() % 5));
      const int padding = step == 1 || step == 4 ? 2 : 0;
      BeginStep(rank, own, count + padding);
      EXPECT_EQ(rank.exchange->waits_for_device(), spec.options.max_padded_bytes == 0 && step < 7);
      const Tokens tokens = RandomTokens(spec, count, padding, random);
      EXPECT_EQ(rank.RunLayer(step % 2, tokens).value(), Combined(tokens));
    }
  });
}

TEST_F(NcclExchangeTest, PaddedAndSummed) { ExpectDirectResults(ThreeRanks()); }
TEST_F(NcclExchangeTest, PaddedOneByOne) { ExpectDirectResults(ThreeRanks({true, kAlwaysPadded})); }
TEST_F(NcclExchangeTest, ExactAndSummed) { ExpectDirectResults(ThreeRanks({false, 0})); }
TEST_F(NcclExchangeTest, ExactOneByOne) { ExpectDirectResults(ThreeRanks({true, 0})); }
TEST_F(NcclExchangeTest, SummedInTwoStages) { ExpectDirectResults(ThreeMachinesOfTwo()); }
TEST_F(NcclExchangeTest, OneByOneInTwoStages) {
  ExpectDirectResults(ThreeMachinesOfTwo({true, kAlwaysPadded}));
}

TEST_F(NcclExchangeTest, UnequalMachinesShareOneRing) {
  GroupSpec spec = ThreeMachinesOfTwo();
  spec.machines = 4;
  ExpectDirectResults(spec);
}

// Rank 0 holds the first three experts.
TEST_F(NcclExchangeTest, OnlySkewedRoutingTakesASecondSlice) {
  constexpr int kRows = 300;
  for (const bool deterministic : {false, true}) {
    GroupSpec spec = ThreeRanks({deterministic, kAlwaysPadded});
    spec.limits.max_rows = kRows;
    OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
      std::minstd_rand random(1 + own.rank());
      for (const int experts : {kExperts, 3}) {
        BeginStep(rank, own, kRows);
        const Tokens tokens = RandomTokens(spec, kRows, 0, random, experts);
        EXPECT_EQ(rank.RunLayer(0, tokens).value(), Combined(tokens));
        EXPECT_EQ(rank.slice_slots.size(), experts == 3 && own.rank() == 0 ? 2 : 1);
        EXPECT_LE(std::ranges::max(rank.slice_slots), RowsInASlice(3, kRows) * kPerRow);
      }
      EXPECT_EQ(rank.offsets[3], own.rank() == 0 ? 3 * kRows * kPerRow : 0);
    });
  }
}

// E4M3 has 4 significant bits, bfloat16 8, and all the terms are positive.
TEST_F(NcclExchangeTest, OnlyBlockFloat8ExpertsAreSentFloat8AndNeverWhenDeterministic) {
  const NcclExchangeOptions all_options[] = {
      {false, kAlwaysPadded}, {false, 0}, {true, kAlwaysPadded}};
  for (const NcclExchangeOptions& options : all_options) {
    GroupSpec spec = ThreeRanks(options);
    spec.limits.width = 9 * kernels::kScaleBlock;  // more than a block packs
    spec.options.float8_layers = {false, true};
    OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
      std::minstd_rand random(1 + own.rank());
      BeginStep(rank, own, 2);
      Tokens tokens = RandomTokens(spec, 2, 0, random);
      // One scale for the row would lose the small blocks.
      for (size_t at = 0; at < tokens.values.size(); ++at) {
        tokens.values[at] *= at / kernels::kScaleBlock % 2 == 0 ? 0x1p-20F : 0x1p20F;
      }
      const std::vector<float> exact = Combined(tokens);
      EXPECT_EQ(rank.RunLayer(0, tokens).value(), exact);
      const std::vector<float> found = rank.RunLayer(1, tokens).value();
      EXPECT_EQ(found == exact, options.deterministic);
      for (size_t at = 0; at < exact.size(); ++at) {
        EXPECT_NEAR(found[at], exact[at], exact[at] * (0x1p-4 + 4 * 0x1p-8));
      }
    });
  }
}

// As after an abort, when the bytes are those of some earlier layer.
TEST_F(NcclExchangeTest, RecordsWithMoreSlotsThanWereAnnouncedStayWithinThem) {
  GroupSpec spec = ThreeRanks();
  LoopbackGroup unconnected(3);
  Rank rank(spec, unconnected[0], /*ordinal=*/0);
  constexpr int kRecords = 40;
  constexpr int kSlots = 64;
  const kernels::cuda::RecordFormat format{kPerRow, spec.limits.width};
  kernels::Rows rows = rank.Zeros(kRecords);
  rows.type = kGpuActivationType;
  const auto numbers = [&](int count) { return rank.Put(std::vector<int32_t>(count)); };
  const kernels::cuda::Arrivals arrivals{
      {rank.Put(std::vector<std::byte>(kRecords * format.bytes())), kRecords, format},
      rows,
      {1, numbers(2), numbers(kSlots), numbers(kRecords * kPerRow)},
      kSlots,
      numbers(kRecords * kPerRow)};
  const kernels::cuda::ExpertOwners owners{numbers(1), numbers(1), 1, 1, /*rank=*/0, 3};
  kernels::cuda::UnpackRecords(rank.device().stream(), owners, arrivals);
  EXPECT_EQ(rank.Get(arrivals.groups.offsets, 2).value(), (std::vector<int32_t>{0, kSlots}));
  EXPECT_EQ(std::ranges::max(rank.Get(arrivals.groups.slots, kRecords * kPerRow).value()),
            kSlots - 1);
}

// The peers begin only once rank 0's device has done the work that was queued behind its dispatch.
TEST_F(NcclExchangeTest, TheDeviceComputesWhileTheDispatchIsInFlight) {
  std::latch computed(1);
  const GroupSpec spec = ThreeRanks();
  OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
    BeginStep(rank, own, 4);
    std::minstd_rand random(1 + own.rank());
    const Tokens tokens = RandomTokens(spec, 4, 0, random);
    const std::vector<float> nothing;
    if (own.rank() != 0) computed.wait();
    const auto compute = [&] {
      if (own.rank() != 0) return;
      EXPECT_EQ(rank.Get(rank.Put(tokens.values), tokens.values.size()).value_or(nothing),
                tokens.values);
      computed.count_down();
    };
    EXPECT_EQ(rank.RunLayer(0, tokens, compute).value_or(nothing), Combined(tokens));
    // Even if the dispatch failed before `compute`.
    if (!computed.try_wait()) computed.count_down();
  });
}

TEST_F(NcclExchangeTest, AReplayInSeveralLegsRunsEveryLayer) {
  const GroupSpec spec = ThreeMachinesOfTwo();
  OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
    BeginStep(rank, own, 1);
    float* const sum = rank.Put(std::vector<float>{0});
    float* const one = rank.Put(std::vector<float>{1});
    int32_t* const first = rank.Put(std::vector<int32_t>{0});
    const auto add_one = [&] {
      rank.device().CombineExperts({one, 1, 1}, first, {first, one, 1}, 1, {sum, 1, 1});
    };
    const std::unique_ptr<kernels::CudaGraph> graph = RecordLayers(spec, rank, 30, add_one).value();
    graph->Replay();
    graph->Replay();
    EXPECT_EQ(rank.Get(sum, 1).value().front(), 60);
  });
}

// The last rank agrees to a step and then hangs: it neither takes part nor leaves the group, until
// the others have done both `wait` and that.
void WhileAPeerHangs(GroupSpec spec, std::chrono::milliseconds timeout,
                     const std::function<void(const GroupSpec&, Rank&)>& wait) {
  spec.timeout = timeout;
  OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
    BeginStep(rank, own, 1);
    if (own.rank() == own.size() - 1) return;
    wait(spec, rank);
    rank.exchange.reset();
    EXPECT_TRUE(IsOk(rank.device().Synchronize()));
  });
}

// As the thread that hears the coordinator does.
std::jthread EndEpochSoon(Rank& rank) {
  return std::jthread([&rank] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    rank.exchange->Cancel();
  });
}

void ExpectLayerToFail(const GroupSpec& spec, Rank& rank, std::string_view words) {
  std::minstd_rand random(1);
  EXPECT_TRUE(FailsWith(rank.RunLayer(0, RandomTokens(spec, 1, 0, random)), words));
}

// Queues `steps` steps of so many layers without a wait, each with `drafts` passes of one more.
auto ExpectStepsToBeCancelled(int layers, int steps = 1, int drafts = 0) {
  return [=](const GroupSpec& spec, Rank& rank) {
    const std::vector<StepHeader> headers(spec.limits.group_size, {.token_count = 1});
    const std::unique_ptr<kernels::CudaGraph> model = RecordLayers(spec, rank, layers).value();
    rank.exchange->BeginStep(headers);
    const std::unique_ptr<kernels::CudaGraph> draft =
        RecordLayers(spec, rank, 1, [] {}, /*layer=*/1).value();
    const std::jthread coordinator = EndEpochSoon(rank);
    for (int pass = 0; pass < steps * (1 + drafts); ++pass) {
      rank.exchange->BeginStep(headers);
      (pass % (1 + drafts) == 0 ? model : draft)->Replay();
    }
    rank.device().Synchronize().IgnoreError();
    rank.exchange->Drain();
    EXPECT_TRUE(IsOk(rank.device().Synchronize()));
  };
}

TEST_F(NcclExchangeTest, ANewEpochEndsAWaitAndLeavesTheDeviceUsable) {
  WhileAPeerHangs(ThreeRanks(), kNoDeadline, [](const GroupSpec& spec, Rank& rank) {
    const std::jthread coordinator = EndEpochSoon(rank);
    ExpectLayerToFail(spec, rank, "the epoch ended");
  });
}

TEST_F(NcclExchangeTest, AWaitForASilentPeerHasADeadline) {
  WhileAPeerHangs(ThreeRanks(), std::chrono::seconds(5), [](const GroupSpec& spec, Rank& rank) {
    ExpectLayerToFail(spec, rank, "did not finish");
  });
}

TEST_F(NcclExchangeTest, ANewEpochReleasesALaunchThatTheDriverBlocks) {
  setenv("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", "1", 1);
  WhileAPeerHangs(ThreeRanks(), kNoDeadline, ExpectStepsToBeCancelled(2));
}

// NCCL's pool holds 32 layers.
TEST_F(NcclExchangeTest, ALongReplayAcrossMachinesDrainsAfterAnAbort) {
  WhileAPeerHangs(ThreeMachinesOfTwo(), kNoDeadline, ExpectStepsToBeCancelled(70));
}

TEST_F(NcclExchangeTest, SeveralStepsInFlightDrainAfterAnAbort) {
  WhileAPeerHangs(Apart(ThreeRanks()), kNoDeadline,
                  ExpectStepsToBeCancelled(/*layers=*/11, /*steps=*/4, /*drafts=*/4));
}

TEST_F(NcclExchangeTest, AnEpochThatEndsDuringACaptureLetsItFinishAndKeepsItFromRunning) {
  WhileAPeerHangs(ThreeRanks(), kNoDeadline, [](const GroupSpec& spec, Rank& rank) {
    const auto end_epoch = [&] { rank.exchange->Cancel(); };
    const std::unique_ptr<kernels::CudaGraph> graph =
        RecordLayers(spec, rank, 3, end_epoch).value();
    graph->Replay();
    EXPECT_TRUE(FailsWith(rank.device().Synchronize(), "the epoch ended"));
    EXPECT_TRUE(FailsWith(RecordLayers(spec, rank, 1), "the epoch ended"));
  });
}

}  // namespace
}  // namespace conclave::worker
