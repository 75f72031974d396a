// Each rank is a thread with an emulated GPU of its own.

#include "worker/exchange/nccl_exchange.h"

#include <barrier>
#include <cstdlib>
#include <latch>
#include <random>

#include "kernels/arena.h"
#include "tests/worker/loopback_group.h"
#include "worker/exchange/nccl_environment.h"

namespace conclave::worker {
namespace {

constexpr int kRanks = 3;
constexpr int kExperts = 8;
constexpr int kPerRow = 3;
constexpr int kWidth = 11;
constexpr int kMaxRows = 150;  // more than the planning kernel takes at once

// In the second layer the last rank has no expert.
Placement TwoLayers() { return {{0, 0, 0, 1, 1, 2, 2, 2}, {1, 0, 1, 0, 1, 0, 1, 1}}; }

// Small whole numbers, so that bfloat16 and sums in any order are exact. A row may name one
// expert twice, as a routing table can.
struct Tokens {
  Tokens(int count, int padding, std::minstd_rand& random) {
    for (int row = 0; row < count + padding; ++row) {
      for (int column = 0; column < kWidth; ++column) values.push_back(random() % 200);
      for (int choice = 0; choice < kPerRow; ++choice) {
        experts.push_back(row < count ? static_cast<int32_t>(random() % kExperts)
                                      : kernels::kElsewhere);
        weights.push_back(1 + random() % 4);
      }
    }
  }

  // Expert e multiplies its input by e + 1.
  std::vector<float> Combined() const {
    std::vector<float> sums(values.size());
    for (size_t index = 0; index < experts.size(); ++index) {
      const size_t first = index / kPerRow * kWidth;
      const float factor = weights[index] * static_cast<float>(experts[index] + 1);
      for (size_t at = first; at < first + kWidth; ++at) sums[at] += factor * values[at];
    }
    return sums;
  }

  std::vector<float> values;
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

class Rank {
 public:
  Rank(Communicator& communicator, const NcclExchangeOptions& options,
       std::chrono::milliseconds timeout)
      : device_(kernels::MakeCudaDevice({.ordinal = communicator.rank()}).value()),
        memory_(*device_, kernels::Device::Usage::kGrowing) {
    const ExchangeSetup setup{
        communicator, TwoLayers(), {kRanks, kMaxRows, kPerRow, kWidth}, timeout};
    exchange = MakeNcclExchange(setup, options, *device_).value();
  }

  // Records layers of one row that chooses no expert, so that they do nothing but exchange.
  absl::StatusOr<std::unique_ptr<kernels::CudaGraph>> RecordLayers(
      int count, const std::function<void()>& before_each = [] {}) {
    const kernels::Rows row{Put(std::vector<float>(kWidth)), 1, kWidth};
    const int32_t* nowhere =
        Put(std::vector<int32_t>(size_t{kRanks} * kPerRow, kernels::kElsewhere));
    const float* weights = Put(std::vector<float>(kPerRow));
    return device_->Capture([&]() -> absl::Status {
      for (int layer = 0; layer < count; ++layer) {
        before_each();
        RETURN_IF_ERROR(exchange->BeginDispatch(0, {row, nowhere, kPerRow, weights}));
        RETURN_IF_ERROR(exchange->FinishDispatch().status());
        RETURN_IF_ERROR(exchange->BeginCombine({row, nowhere}));
        RETURN_IF_ERROR(exchange->FinishCombine().status());
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::vector<float>> RunLayer(
      int layer, const Tokens& tokens, const std::function<void()>& during_dispatch = [] {}) {
    const int count = static_cast<int>(tokens.values.size() / kWidth);
    kernels::Routing routing{Put(tokens.experts), Put(tokens.weights), kPerRow};
    RETURN_IF_ERROR(exchange->BeginDispatch(
        layer, {{Put(tokens.values), count, kWidth}, routing.experts, kPerRow, routing.weights}));
    during_dispatch();
    ASSIGN_OR_RETURN(const RoutedRows arrived, exchange->FinishDispatch());
    ASSIGN_OR_RETURN(const ExpertOutputs computed, RunExperts(arrived));
    RETURN_IF_ERROR(exchange->BeginCombine(computed));
    ASSIGN_OR_RETURN(const ExpertOutputs returned, exchange->FinishCombine());

    if (returned.weights != nullptr) routing.weights = returned.weights;
    const kernels::Rows sums{Put(std::vector<float>(tokens.values.size())), count, kWidth};
    device_->CombineExperts(returned.rows, returned.slots, routing, 1, sums);
    return Get(sums.floats(), tokens.values.size());
  }

  absl::StatusOr<std::vector<float>> RoundTrip(const std::vector<float>& values) {
    return Get<float>(Put(values), values.size());
  }

  absl::Status Synchronize() { return device_->Synchronize(); }

  // A number on the device: how to read it, and how to queue adding one to it.
  std::pair<std::function<float()>, std::function<void()>> MakeCounter() {
    float* const sum = Put(std::vector<float>{0});
    float* const one = Put(std::vector<float>{1});
    int32_t* const first = Put(std::vector<int32_t>{0});
    return {[=, this] { return Get<float>(sum, 1).value().front(); },
            [=, this] {
              device_->CombineExperts({one, 1, 1}, first, {first, one, 1}, 1, {sum, 1, 1});
            }};
  }

 private:
  template <typename Value>
  Value* Put(const std::vector<Value>& values) {
    return const_cast<Value*>(memory_.Copy(values).value());
  }

  template <typename Value>
  absl::StatusOr<std::vector<Value>> Get(const Value* from, size_t count) {
    // A download that a failed wait leaves behind still needs its destination.
    std::vector<std::byte>& bytes = downloads_.emplace_back(count * sizeof(Value));
    device_->Download(reinterpret_cast<const std::byte*>(from), bytes);
    RETURN_IF_ERROR(device_->Synchronize());
    const auto* values = reinterpret_cast<const Value*>(bytes.data());
    return std::vector(values, values + count);
  }

  absl::StatusOr<ExpertOutputs> RunExperts(const RoutedRows& arrived) {
    const size_t count = arrived.rows.count;
    ASSIGN_OR_RETURN(const std::vector<int32_t> experts, Get(arrived.experts, count * kPerRow));
    ASSIGN_OR_RETURN(const std::vector<float> values,
                     Get<float>(arrived.rows.floats(), count * kWidth));
    std::vector<int32_t> slots(experts.size(), kernels::kElsewhere);
    std::vector<float> outputs;
    for (size_t index = 0; index < experts.size(); ++index) {
      if (experts[index] == kernels::kElsewhere) continue;
      slots[index] = static_cast<int32_t>(outputs.size() / kWidth);
      for (const float value : std::span(values).subspan(index / kPerRow * kWidth, kWidth)) {
        outputs.push_back(value * static_cast<float>(experts[index] + 1));
      }
    }
    return ExpertOutputs{{Put(outputs), static_cast<int>(outputs.size() / kWidth), kWidth},
                         Put(slots)};
  }

  std::unique_ptr<kernels::CudaDevice> device_;
  kernels::Arena memory_;
  std::vector<std::vector<std::byte>> downloads_;

 public:
  std::unique_ptr<RowExchange> exchange;
};

class NcclExchangeTest : public testing::Test {
 protected:
  NcclExchangeTest() {
    setenv("CONCLAVE_CUDA_HOST_DEVICES", "3", 1);
    setenv("CONCLAVE_CUDA_HOST_APART", "0", 1);
    setenv("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", "0", 1);
    setenv("CONCLAVE_CUDA_HOST_FROZEN_PROXIES", "1", 1);
    PrepareNcclEnvironment(/*shares_card=*/false);
  }

  void PutEachRankOnItsOwnMachine() {
    setenv("CONCLAVE_CUDA_HOST_APART", "1", 1);
    apart_ = true;
  }

  // Runs `work` on every rank of a connected group. No rank leaves before all are done.
  void OnEveryRank(const NcclExchangeOptions& options, std::chrono::milliseconds timeout,
                   const std::function<void(Rank&, Communicator&)>& work) const {
    LoopbackGroup group(kRanks);
    group.Connect();
    std::barrier together(kRanks);
    std::string id;
    group.OnEveryRank([&](Communicator& communicator) {
      NcclExchangeOptions own = options;
      if (apart_) own.host = std::to_string(communicator.rank());
      Rank rank(communicator, own, timeout);
      if (communicator.rank() == 0) id = rank.exchange->rendezvous();
      together.arrive_and_wait();
      EXPECT_TRUE(IsOk(rank.exchange->Connect(id)));
      together.arrive_and_wait();
      work(rank, communicator);
      together.arrive_and_wait();
    });
  }

  void ExpectDirectResults(const NcclExchangeOptions& options) const {
    OnEveryRank(options, std::chrono::seconds(120), [&](Rank& rank, Communicator& communicator) {
      std::minstd_rand random(1 + communicator.rank());
      // Every set of idle ranks but the full one comes up.
      for (int step = 0; step < 7; ++step) {
        const bool idle = (step >> communicator.rank() & 1) != 0;
        const int count =
            idle ? 0 : (step == 3 ? kMaxRows - 2 : 1 + static_cast<int>(random() % 5));
        const int padding = step % 3 == 1 ? 2 : 0;
        rank.exchange->BeginStep(
            communicator.ExchangeHeaders({.token_count = count + padding}).value());
        EXPECT_EQ(rank.exchange->waits_for_device(), options.max_padded_bytes == 0);
        const Tokens tokens(count, padding, random);
        EXPECT_EQ(rank.RunLayer(step % 2, tokens).value(), tokens.Combined());
      }
    });
  }

  // The last rank agrees to a step and then hangs: it neither takes part nor leaves the group,
  // until the others have done both `wait` and that.
  void WhileAPeerHangs(std::chrono::milliseconds timeout,
                       const std::function<void(Rank&)>& wait) const {
    OnEveryRank({.max_padded_bytes = 1 << 20}, timeout, [&](Rank& rank, Communicator& own) {
      rank.exchange->BeginStep(own.ExchangeHeaders({.token_count = 1}).value());
      if (own.rank() == kRanks - 1) return;
      wait(rank);
      rank.exchange.reset();
      EXPECT_TRUE(IsOk(rank.Synchronize()));
    });
  }

 private:
  bool apart_ = false;
};

// As the thread that hears the coordinator does.
std::jthread EndEpochSoon(Rank& rank) {
  return std::jthread([&rank] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    rank.exchange->Cancel();
  });
}

void ExpectLayerToFail(Rank& rank, std::string_view words) {
  std::minstd_rand random(1);
  EXPECT_TRUE(FailsWith(rank.RunLayer(0, Tokens(1, 0, random)), words));
}

void ExpectReplayToBeCancelled(Rank& rank, int layers) {
  const std::unique_ptr<kernels::CudaGraph> graph = rank.RecordLayers(layers).value();
  const std::jthread coordinator = EndEpochSoon(rank);
  graph->Replay();
  rank.Synchronize().IgnoreError();
  rank.exchange->Drain();
  EXPECT_TRUE(IsOk(rank.Synchronize()));
}

TEST_F(NcclExchangeTest, PaddedAndSummed) { ExpectDirectResults({true, 1 << 20}); }
TEST_F(NcclExchangeTest, PaddedOneByOne) { ExpectDirectResults({false, 1 << 20}); }
TEST_F(NcclExchangeTest, ExactAndSummed) { ExpectDirectResults({true, 0}); }
TEST_F(NcclExchangeTest, ExactOneByOne) { ExpectDirectResults({false, 0}); }

// The peers begin only once rank 0's device has done the work that was queued behind its dispatch.
TEST_F(NcclExchangeTest, TheDeviceComputesWhileTheDispatchIsInFlight) {
  std::latch computed(1);
  OnEveryRank({true, 1 << 20}, std::chrono::seconds(30), [&](Rank& rank, Communicator& own) {
    rank.exchange->BeginStep(own.ExchangeHeaders({.token_count = 4}).value());
    std::minstd_rand random(1 + own.rank());
    const Tokens tokens(4, 0, random);
    if (own.rank() != 0) computed.wait();
    const auto compute = [&] {
      if (own.rank() != 0) return;
      EXPECT_EQ(rank.RoundTrip(tokens.values).value_or(std::vector<float>()), tokens.values);
      computed.count_down();
    };
    EXPECT_EQ(rank.RunLayer(0, tokens, compute).value_or(std::vector<float>()), tokens.Combined());
    // Even if the dispatch failed before `compute`.
    if (!computed.try_wait()) computed.count_down();
  });
}

// A fault in any of these shows as a test that never ends.
constexpr std::chrono::hours kNoDeadline{1};

TEST_F(NcclExchangeTest, ANewEpochEndsAWaitAndLeavesTheDeviceUsable) {
  WhileAPeerHangs(kNoDeadline, [](Rank& rank) {
    const std::jthread coordinator = EndEpochSoon(rank);
    ExpectLayerToFail(rank, "the epoch ended");
  });
}

TEST_F(NcclExchangeTest, AWaitForASilentPeerHasADeadline) {
  WhileAPeerHangs(std::chrono::seconds(5),
                  [](Rank& rank) { ExpectLayerToFail(rank, "did not finish"); });
}

TEST_F(NcclExchangeTest, ANewEpochReleasesALaunchThatTheDriverBlocks) {
  setenv("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", "1", 1);
  WhileAPeerHangs(kNoDeadline, [](Rank& rank) { ExpectReplayToBeCancelled(rank, 2); });
}

// 300 layers with 2 remote peers are more than twice what NCCL's pool holds.
TEST_F(NcclExchangeTest, ALongReplayAcrossMachinesDrainsAfterAnAbort) {
  PutEachRankOnItsOwnMachine();
  WhileAPeerHangs(kNoDeadline, [](Rank& rank) { ExpectReplayToBeCancelled(rank, 300); });
}

TEST_F(NcclExchangeTest, AReplayInSeveralLegsRunsEveryLayer) {
  PutEachRankOnItsOwnMachine();
  OnEveryRank({true, 1 << 20}, kNoDeadline, [](Rank& rank, Communicator& own) {
    const std::span<const StepHeader> headers = own.ExchangeHeaders({.token_count = 1}).value();
    rank.exchange->BeginStep(headers);
    const auto [count, add_one] = rank.MakeCounter();
    const std::unique_ptr<kernels::CudaGraph> graph = rank.RecordLayers(150, add_one).value();
    graph->Replay();
    graph->Replay();
    EXPECT_EQ(count(), 300);
  });
}

TEST_F(NcclExchangeTest, AnEpochThatEndsDuringACaptureLetsItFinishAndKeepsItFromRunning) {
  WhileAPeerHangs(kNoDeadline, [](Rank& rank) {
    const auto end_epoch = [&] { rank.exchange->Cancel(); };
    const std::unique_ptr<kernels::CudaGraph> graph = rank.RecordLayers(3, end_epoch).value();
    graph->Replay();
    EXPECT_TRUE(FailsWith(rank.Synchronize(), "the epoch ended"));
    EXPECT_TRUE(FailsWith(rank.RecordLayers(1), "the epoch ended"));
  });
}

}  // namespace
}  // namespace conclave::worker
