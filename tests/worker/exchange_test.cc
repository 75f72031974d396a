#include <algorithm>
#include <latch>
#include <numeric>
#include <random>

#include "kernels/cpu/cpu_device.h"
#include "tests/worker/loopback_group.h"
#include "worker/exchange/row_exchange.h"

namespace conclave::worker {
namespace {

constexpr int kWidth = 5;
constexpr int kPerRow = 3;
// No row picks the last expert.
constexpr int kPickedExperts = 7;

// One rank's input to a layer.
struct RoutedTokens {
  RoutedTokens(int count, std::minstd_rand& random) : values(static_cast<size_t>(count) * kWidth) {
    for (float& value : values) value = static_cast<float>(random() % 1000);
    std::vector<int32_t> choices(kPickedExperts);
    std::iota(choices.begin(), choices.end(), 0);
    for (int row = 0; row < count; ++row) {
      std::ranges::shuffle(choices, random);
      experts.insert(experts.end(), choices.begin(), choices.begin() + kPerRow);
    }
  }

  RoutedRows Routed() {
    return {.rows = {values.data(), static_cast<int>(values.size() / kWidth), kWidth},
            .experts = experts.data(),
            .per_row = kPerRow};
  }

  std::vector<float> values;
  std::vector<int32_t> experts;
};

// What an expert makes of an assignment.
std::vector<float> Compute(const RoutedRows& routed, int assignment) {
  const float* row = routed.rows.row(assignment / kPerRow);
  std::vector<float> output(row, row + kWidth);
  for (float& value : output) value += 1000.0F * static_cast<float>(routed.experts[assignment]);
  return output;
}

// The outputs are stored backwards, so that a slot is never simply its assignment.
struct Computed {
  explicit Computed(const RoutedRows& routed)
      : slots(static_cast<size_t>(routed.rows.count) * kPerRow, kernels::kElsewhere) {
    for (int assignment = static_cast<int>(slots.size()) - 1; assignment >= 0; --assignment) {
      if (routed.experts[assignment] == kernels::kElsewhere) continue;
      slots[assignment] = static_cast<int32_t>(values.size() / kWidth);
      std::ranges::copy(Compute(routed, assignment), std::back_inserter(values));
    }
  }

  ExpertOutputs Outputs() {
    return {.rows = {values.data(), static_cast<int>(values.size() / kWidth), kWidth},
            .slots = slots.data()};
  }

  std::vector<float> values;
  std::vector<int32_t> slots;
};

void ExpectOnlyRowsFor(int rank, const std::vector<int32_t>& owners, const RoutedRows& arrived) {
  for (int row = 0; row < arrived.rows.count; ++row) {
    const std::span experts(arrived.experts + static_cast<ptrdiff_t>(row) * kPerRow, kPerRow);
    EXPECT_LT(std::ranges::count(experts, kernels::kElsewhere), kPerRow);
    for (const int32_t expert : experts)
      EXPECT_TRUE(expert == kernels::kElsewhere || owners[expert] == rank);
  }
}

void RunLayer(RowExchange& exchange, int rank, const Placement& placement, int layer,
              RoutedTokens tokens) {
  const RoutedRows own = tokens.Routed();
  ASSERT_TRUE(IsOk(exchange.BeginDispatch(layer, own)));
  const absl::StatusOr<RoutedRows> arrived = exchange.FinishDispatch();
  ASSERT_TRUE(IsOk(arrived));
  ExpectOnlyRowsFor(rank, placement[layer], *arrived);

  Computed computed(*arrived);
  ASSERT_TRUE(IsOk(exchange.BeginCombine(computed.Outputs())));
  const absl::StatusOr<ExpertOutputs> returned = exchange.FinishCombine();
  ASSERT_TRUE(IsOk(returned));
  for (int assignment = 0; assignment < own.rows.count * kPerRow; ++assignment) {
    const float* output = returned->rows.row(returned->slots[assignment]);
    EXPECT_EQ(std::vector(output, output + kWidth), Compute(own, assignment));
  }
}

TEST(HostExchangeTest, ReturnsWhatADirectComputationGives) {
  // Rank 3 has only the expert that nobody picks, or none. In layer 2 one rank has them all.
  const Placement placement = {
      {0, 0, 0, 0, 1, 2, 2, 3}, {2, 1, 0, 2, 1, 0, 2, 1}, {1, 1, 1, 1, 1, 1, 1, 1}};
  LoopbackGroup group(4);
  group.Connect();
  group.OnEveryRank([&](Communicator& own) {
    const std::unique_ptr<RowExchange> exchange = MakeHostExchange(own, placement);
    std::minstd_rand random(1 + own.rank());
    // Every set of idle ranks comes up, with all of them idle too.
    for (int step = 0; step < 64; ++step) {
      const bool idle = (step >> own.rank() & 1) != 0;
      const int count = idle ? 0 : 1 + static_cast<int>(random() % (step < 32 ? 2 : 40));
      exchange->BeginStep(own.ExchangeHeaders({.token_count = count}).value());
      for (int layer = 0; layer < std::ssize(placement); ++layer) {
        RunLayer(*exchange, own.rank(), placement, layer, RoutedTokens(count, random));
      }
    }
  });
}

// Returns how many slices it took.
int CombineInSlices(ExpertExchange& exchange, const MoeCall& call, kernels::Rows sums) {
  EXPECT_TRUE(IsOk(exchange.Dispatch(call)));
  for (int slices = 1;; ++slices) {
    const GroupedRows slice = exchange.Receive(call).value();
    EXPECT_LE(slice.max_slots, RowsInASlice(3, call.rows.count) * kPerRow);
    std::vector<float> outputs;
    for (int32_t expert = 0; expert < call.experts; ++expert) {
      for (int slot = slice.groups.offsets[expert]; slot < slice.groups.offsets[expert + 1];
           ++slot) {
        const RoutedRows one{slice.rows.slice(slice.groups.source_rows[slot], 1), &expert};
        std::ranges::copy(Compute(one, 0), std::back_inserter(outputs));
      }
    }
    const kernels::Rows rows{outputs.data(), static_cast<int>(slice.max_slots), kWidth};
    EXPECT_TRUE(IsOk(exchange.Combine(call, rows, 1, sums)));
    if (slice.is_last) return slices;
  }
}

TEST(HostExchangeTest, OnlySkewedRoutingTakesASecondSlice) {
  constexpr int kRows = 300;
  constexpr int kAssignments = kRows * kPerRow;
  const Placement placement = {{0, 0, 0, 1, 1, 2, 2}, {1, 1, 1, 1, 1, 1, 1}};
  LoopbackGroup group(3);
  group.Connect();
  group.OnEveryRank([&](Communicator& own) {
    const auto device = kernels::MakeCpuDevice(/*threads=*/1);
    const auto exchange = MakeHostExchange(own, placement, kRows);
    std::minstd_rand random(1 + own.rank());
    exchange->BeginStep(own.ExchangeHeaders({.token_count = kRows}).value());
    for (const int layer : {1, 0}) {
      RoutedTokens tokens(kRows, random);
      kernels::ScratchStack scratch(nullptr, 0, Encoding::kFloat32);
      std::vector<float> weights(kAssignments, 1);
      std::vector<int32_t> offsets(kPickedExperts + 1);
      const MoeCall call{*device,
                         scratch,
                         layer,
                         kPickedExperts,
                         tokens.Routed().rows,
                         {tokens.experts.data(), weights.data(), kPerRow},
                         offsets.data()};
      std::vector<float> sums(tokens.values.size());
      const bool has_all = layer == 1 && own.rank() == 1;
      EXPECT_EQ(CombineInSlices(*exchange, call, {sums.data(), kRows, kWidth}), has_all ? 2 : 1);
      EXPECT_EQ(offsets.back() == 3 * kAssignments, has_all);

      std::vector<float> expected(sums.size());
      for (int assignment = 0; assignment < kAssignments; ++assignment) {
        for (int at = assignment / kPerRow * kWidth;
             const float value : Compute(tokens.Routed(), assignment)) {
          expected[at++] += value;
        }
      }
      EXPECT_EQ(sums, expected);
    }
  });
}

// Rank 0 is busy, as if with its shared experts, from before its peer begins until it has the rows.
TEST(HostExchangeTest, RowsTravelWhileTheirSenderComputes) {
  LoopbackGroup group(2, std::chrono::seconds(10));
  group.Connect();
  std::latch begun(1);
  std::latch delivered(1);
  group.OnEveryRank([&](Communicator& own) {
    const auto exchange = MakeHostExchange(own, {{0, 1, 0, 1, 0, 1, 0, 1}});
    std::minstd_rand random(1 + own.rank());
    RoutedTokens tokens(20, random);
    exchange->BeginStep(own.ExchangeHeaders({.token_count = 20}).value());
    if (own.rank() == 1) begun.wait();
    EXPECT_TRUE(IsOk(exchange->BeginDispatch(0, tokens.Routed())));
    if (own.rank() == 0) {
      begun.count_down();
      delivered.wait();
    }
    const absl::StatusOr<RoutedRows> arrived = exchange->FinishDispatch();
    if (own.rank() == 1) delivered.count_down();
    ASSERT_TRUE(IsOk(arrived));
    EXPECT_GT(arrived->rows.count, 20);
  });
}

}  // namespace
}  // namespace conclave::worker
