// Each rank is a thread with an emulated GPU of its own.

#include "worker/exchange/nccl_exchange.h"

#include <atomic>
#include <barrier>
#include <cstdlib>
#include <latch>
#include <random>

#include "tests/worker/loopback_group.h"
#include "worker/model/arena.h"

namespace conclave {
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
        experts.push_back(row < count ? static_cast<int32_t>(random() % kExperts) : kElsewhere);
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
       std::chrono::milliseconds timeout, const std::atomic<bool>& epoch_ended)
      : device_(MakeCudaDevice({.ordinal = communicator.rank()}).value()),
        memory_(*device_, Device::Usage::kGrowing) {
    const ExchangeSetup setup{
        communicator, TwoLayers(), {kRanks, kMaxRows, kPerRow, kWidth}, timeout, [&] {
          return epoch_ended.load();
        }};
    exchange = MakeNcclExchange(setup, options, *device_).value();
  }

  absl::StatusOr<std::vector<float>> RunLayer(
      int layer, const Tokens& tokens, const std::function<void()>& during_dispatch = [] {}) {
    const int count = static_cast<int>(tokens.values.size() / kWidth);
    Routing routing{Put(tokens.experts), Put(tokens.weights), kPerRow};
    RETURN_IF_ERROR(exchange->BeginDispatch(
        layer, {{Put(tokens.values), count, kWidth}, routing.experts, kPerRow, routing.weights}));
    during_dispatch();
    ASSIGN_OR_RETURN(const RoutedRows arrived, exchange->FinishDispatch());
    ASSIGN_OR_RETURN(const ExpertOutputs computed, RunExperts(arrived));
    RETURN_IF_ERROR(exchange->BeginCombine(computed));
    ASSIGN_OR_RETURN(const ExpertOutputs returned, exchange->FinishCombine());

    if (returned.weights != nullptr) routing.weights = returned.weights;
    const Rows sums{Put(std::vector<float>(tokens.values.size())), count, kWidth};
    device_->CombineExperts(returned.rows, returned.slots, routing, 1, sums);
    return Get(sums.data, tokens.values.size());
  }

  absl::StatusOr<std::vector<float>> RoundTrip(const std::vector<float>& values) {
    return Get<float>(Put(values), values.size());
  }

  absl::Status Synchronize() { return device_->Synchronize(); }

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
                     Get<float>(arrived.rows.data, count * kWidth));
    std::vector<int32_t> slots(experts.size(), kElsewhere);
    std::vector<float> outputs;
    for (size_t index = 0; index < experts.size(); ++index) {
      if (experts[index] == kElsewhere) continue;
      slots[index] = static_cast<int32_t>(outputs.size() / kWidth);
      for (const float value : std::span(values).subspan(index / kPerRow * kWidth, kWidth)) {
        outputs.push_back(value * static_cast<float>(experts[index] + 1));
      }
    }
    return ExpertOutputs{{Put(outputs), static_cast<int>(outputs.size() / kWidth), kWidth},
                         Put(slots)};
  }

  std::unique_ptr<CudaDevice> device_;
  Arena memory_;
  std::vector<std::vector<std::byte>> downloads_;

 public:
  std::unique_ptr<ExpertExchange> exchange;
};

class NcclExchangeTest : public testing::Test {
 protected:
  NcclExchangeTest() { setenv("CONCLAVE_CUDA_HOST_DEVICES", "3", 1); }

  // Runs `work` on every rank of a connected group. No rank leaves before all are done.
  void OnEveryRank(const NcclExchangeOptions& options, std::chrono::milliseconds timeout,
                   const std::function<void(Rank&, Communicator&)>& work) {
    LoopbackGroup group(kRanks);
    group.Connect();
    std::barrier together(kRanks);
    std::string id;
    group.OnEveryRank([&](Communicator& communicator) {
      Rank rank(communicator, options, timeout, epoch_ended);
      if (communicator.rank() == 0) id = rank.exchange->rendezvous();
      together.arrive_and_wait();
      EXPECT_TRUE(IsOk(rank.exchange->Connect(id)));
      together.arrive_and_wait();
      work(rank, communicator);
      together.arrive_and_wait();
    });
  }

  void ExpectDirectResults(const NcclExchangeOptions& options) {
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

  // The last rank agrees to a step and then takes no part in it.
  void ExpectWaitToEnd(std::chrono::milliseconds timeout, bool end_epoch, std::string_view words) {
    OnEveryRank({.max_padded_bytes = 1 << 20}, timeout, [&](Rank& rank, Communicator& own) {
      rank.exchange->BeginStep(own.ExchangeHeaders({.token_count = 1}).value());
      if (own.rank() == kRanks - 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        epoch_ended = end_epoch;
        return;
      }
      std::minstd_rand random(1);
      EXPECT_TRUE(FailsWith(rank.RunLayer(0, Tokens(1, 0, random)), words));
      rank.exchange.reset();
      EXPECT_TRUE(IsOk(rank.Synchronize()));
    });
  }

  std::atomic<bool> epoch_ended = false;
};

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

TEST_F(NcclExchangeTest, ANewEpochEndsAWaitAndLeavesTheDeviceUsable) {
  ExpectWaitToEnd(std::chrono::seconds(120), /*end_epoch=*/true, "the epoch ended");
}

TEST_F(NcclExchangeTest, AWaitForASilentPeerHasADeadline) {
  ExpectWaitToEnd(std::chrono::seconds(5), /*end_epoch=*/false, "did not finish");
}

}  // namespace
}  // namespace conclave
