// Memory, and the operations that make one pass over each row.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/sampling_operations.h"
#include "tests/kernels/device_fixture.h"
#include "tests/status_expectations.h"

namespace conclave::kernels {
namespace {

using reference::Expected;
using reference::kRounding;

TEST_P(DeviceTest, MemoryIsAlignedAndKeepsItsBytes) {
  for (const auto usage : {Device::Usage::kFilledAtOnce, Device::Usage::kGrowing}) {
    for (const size_t count : {0, 1, 70'001, 800'003}) {
      std::vector<int32_t> values(count);
      std::iota(values.begin(), values.end(), 1);
      const absl::StatusOr<DeviceMemory> memory = device().Allocate(4 * count, usage);
      ASSERT_TRUE(IsOk(memory));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(memory->get()) % kDeviceAlignment, 0);
      device().Upload(std::as_bytes(std::span(values)), memory->get());
      EXPECT_TRUE(Download(reinterpret_cast<int32_t*>(memory->get()), count) == values);
    }
  }
}

TEST_P(DeviceTest, AnImpossibleAllocationIsAnError) {
  for (const size_t bytes : {size_t{1} << 59, SIZE_MAX}) {
    EXPECT_TRUE(FailsWith(device().Allocate(bytes, Device::Usage::kGrowing), "cannot allocate"));
  }
}

// A rank with no request of its own runs such steps. The fixture checks that nothing is written.
TEST_P(DeviceTest, EveryOperationAcceptsZeroRows) {
  const Rows none = AllocateRows(0, 8);
  auto* no_integers = Allocate<int32_t>(0);
  const Matrix matrix = Pack(RandomMatrix({Encoding::kBfloat16, 8, 8}));
  const PagedCache cache{.page_tokens = 16, .kv_heads = 1, .head_size = 8};
  const Routing routing{no_integers, none.floats(), 2};
  const ExpertGroups groups{3, Allocate<int32_t>(4), no_integers, no_integers};
  device().Embed(matrix, no_integers, 1, none);
  device().GatherRows(none, no_integers, none);
  device().RmsNorm(none, {}, none);
  device().AddRmsNorm(none, {}, none);
  device().Project(none, {});
  device().RotaryFactors(no_integers, nullptr, 1, none);
  device().NormAndRotate(none, 8, {}, none, RotaryPairing::kHalves);
  device().StoreKeysAndValues(none, none, {}, cache);
  device().Attend(none, {}, cache, {}, none);
  device().Route(none, {}, nullptr, routing);
  device().GroupByExpert(no_integers, 0, 2, groups);
  device().ProjectGatedGroups(none, nullptr, groups, none);
  device().ProjectGroups(none, nullptr, groups, none);
  device().CombineExperts(none, no_integers, routing, 1, none);
  device().sampling().Sample(none, nullptr, nullptr, no_integers);
  device().sampling().Score(none, no_integers, 2, nullptr);
  EXPECT_EQ(Download(groups.offsets, 4), std::vector<int32_t>(4, 0));
}

TEST_P(DeviceTest, CopyBytesReachesSharedHostMemoryAtEveryAlignment) {
  constexpr size_t kStride = 4200;
  constexpr size_t kCopies = 18;
  struct alignas(1 << 16) Shared {
    std::array<ByteCopy, kCopies> copies;
    std::array<uint8_t, kCopies * kStride> bytes;
  };
  const auto host = std::make_unique<Shared>();
  const DeviceMemory shared =
      device().ShareHostMemory(std::as_bytes(std::span(host.get(), 1))).value();
  std::vector<uint8_t> source(2 * kStride);
  for (size_t at = 0; at < source.size(); ++at) source[at] = static_cast<uint8_t>(at % 251 + 1);
  const auto* from = reinterpret_cast<const std::byte*>(Upload(source));
  std::vector<uint8_t> expected(host->bytes.size());
  for (size_t index = 0; index < kCopies; ++index) {
    const size_t bytes = index == 1 ? 0 : 4096 + index;
    host->copies[index] = {from + index, shared.get() + offsetof(Shared, bytes) + index * kStride,
                           bytes};
    std::copy_n(&source[index], bytes, &expected[index * kStride]);
  }
  device().CopyBytes(reinterpret_cast<const ByteCopy*>(shared.get()), kCopies);
  device().CopyBytes(nullptr, 0);
  ASSERT_TRUE(device().Synchronize().ok());
  EXPECT_TRUE(std::ranges::equal(host->bytes, expected));
}

TEST_P(DeviceTest, GatherRowsCopiesTheNamedRows) {
  const Rows out = AllocateRows(3, 2);
  device().GatherRows(UploadRows({1, 2, 3, 4, 5, 6}, 2), Upload<int32_t>({2, 0, 2}), out);
  EXPECT_EQ(Download(out), (std::vector<float>{5, 6, 1, 2, 5, 6}));
}

TEST_P(DeviceTest, RmsNormMatchesTheReference) {
  constexpr int kRows = 12;
  for (const int width : {1, 7, 16, 67, 1024, 2048, 7169}) {
    // Small enough for epsilon to matter.
    std::vector<float> in = RandomFloats(kRows * width, 0.01F);
    std::fill_n(in.begin(), width, 0.0F);
    const std::vector<float> weight = RandomFloats(width);
    const Rows out = AllocateRows(kRows, width);
    device().RmsNorm(UploadRows(in, width), {Upload(weight), 1e-5F}, out);
    for (int row = 0; row < kRows; ++row) {
      ASSERT_TRUE(IsNear(Download(out.slice(row, 1)),
                         reference::RmsNorm(RowOf(in, row, width), weight, 1e-5F)));
    }
  }
}

TEST_P(DeviceTest, AddRmsNormAddsToWhatIsThere) {
  constexpr int kRows = 3;
  for (const int width : {1, 67, 5376}) {
    const std::vector<float> in = RandomFloats(kRows * width, 0.01F);
    const std::vector<float> weight = RandomFloats(width);
    const std::vector<float> before = RandomFloats(kRows * width);
    const Rows out = UploadRows(before, width);
    device().AddRmsNorm(UploadRows(in, width), {Upload(weight), 1e-5F}, out);
    std::vector<Expected> expected;
    for (int row = 0; row < kRows; ++row) {
      for (const Expected added : reference::RmsNorm(RowOf(in, row, width), weight, 1e-5F)) {
        const double sum = before[expected.size()] + added.value;
        expected.push_back({sum, added.tolerance + kRounding * std::abs(sum)});
      }
    }
    EXPECT_TRUE(IsNear(Download(out), expected));
  }
}

TEST_P(DeviceTest, RotaryFactorsFollowEachRowsPosition) {
  constexpr float kScale = 1.25F;
  const std::vector<float> frequencies{1, 0.3F, 1e-5F};
  const std::vector<int32_t> positions{0, 1, 77, 77, 1'000'001, 1'000'000, 0};
  const Rows out = AllocateRows(7, 6);
  device().RotaryFactors(Upload(positions), Upload(frequencies), kScale, out);

  std::vector<Expected> expected;
  for (const int32_t position : positions) {
    for (size_t index = 0; index < 6; ++index) {
      const double angle = static_cast<float>(position) * frequencies[index % 3];
      expected.push_back({kScale * (index < 3 ? std::cos(angle) : std::sin(angle)), 4 * kRounding});
    }
  }
  EXPECT_TRUE(IsNear(Download(out), expected));
}

TEST_P(DeviceTest, NormAndRotateMatchesTheReference) {
  constexpr int kRows = 4;
  constexpr int kHeads = 3;
  using enum RotaryPairing;
  for (const auto& [head_size, rotated] :
       {std::pair{2, 2}, {64, 64}, {128, 128}, {38, 38}, {80, 22}}) {
    for (const auto& [normed, pairing] : {std::pair{false, kHalves},
                                          {true, kHalves},
                                          {false, kInterleaved},
                                          {true, kInterleaved}}) {
      const std::vector<float> in = RandomFloats(kRows * kHeads * head_size);
      const std::vector<float> weight = RandomFloats(head_size);
      const std::vector<float> factors = RandomFloats(kRows * rotated);
      const Rows heads = UploadRows(in, kHeads * head_size);
      device().NormAndRotate(heads, head_size, {normed ? Upload(weight) : nullptr, 1e-6F},
                             UploadRows(factors, rotated), pairing);

      const std::vector<float> out = Download(heads);
      for (int head = 0; head < kRows * kHeads; ++head) {
        std::vector<Expected> expected;
        for (const float value : RowOf(in, head, head_size)) expected.push_back({value});
        if (normed) expected = reference::RmsNorm(RowOf(in, head, head_size), weight, 1e-6F);
        ASSERT_TRUE(
            IsNear(RowOf(out, head, head_size),
                   reference::Rotate(expected, RowOf(factors, head / kHeads, rotated), pairing)));
      }
    }
  }
}

void ExpectRouting(DeviceTest& test, const std::vector<float>& logits, int experts, int per_row,
                   RoutingRule rule, const std::vector<float>& bias = {}) {
  const size_t rows = logits.size() / experts;
  const Routing out{test.Allocate<int32_t>(rows * per_row), test.Allocate<float>(rows * per_row),
                    per_row};
  test.device().Route(test.UploadRows(logits, experts), rule,
                      bias.empty() ? nullptr : test.Upload(bias), out);
  for (size_t row = 0; row < rows; ++row) {
    const reference::Choice expected =
        reference::Route(RowOf(logits, row, experts), rule, bias, per_row);
    ASSERT_EQ(test.Download(out.experts + row * per_row, per_row), expected.experts);
    ASSERT_TRUE(IsNear(test.Download(out.weights + row * per_row, per_row), expected.weights));
  }
}

TEST_P(DeviceTest, RouteMatchesTheReference) {
  for (const auto& [experts, per_row] : {std::pair{1, 1}, {5, 5}, {7, 2}, {128, 8}, {513, 35}}) {
    for (const bool renormalizes : {false, true}) {
      // Coarse values tie often, and large ones would overflow a plain exponential.
      std::vector<float> logits = RandomFloats(30 * experts, 4);
      for (float& logit : logits) logit = 200 + std::round(logit) / 2;
      ExpectRouting(*this, logits, experts, per_row, {.renormalizes = renormalizes});
    }
  }
}

TEST_P(DeviceTest, RouteKeepsToTheBestGroups) {
  constexpr int kRows = 10;
  for (const auto& [experts, per_row, groups, kept] :
       {std::array{6, 2, 1, 1}, {12, 6, 4, 2}, {160, 6, 8, 3}, {256, 8, 8, 4}, {96, 40, 32, 31}}) {
    for (const bool renormalizes : {false, true}) {
      const std::vector<float> logits = RandomFloats(kRows * experts, 3);
      RoutingRule rule{ExpertScore::kSoftmax, renormalizes, 2.5F, groups, kept};
      ExpectRouting(*this, logits, experts, per_row, rule);
      rule.score = ExpertScore::kSigmoid;
      ExpectRouting(*this, std::vector<float>(experts), experts, per_row, rule);
      // Every selection score is negative, so a dropped group must count for less than zero.
      std::vector<float> bias = RandomFloats(experts, 0.3F);
      for (float& value : bias) value -= 3;
      ExpectRouting(*this, logits, experts, per_row, rule, bias);
    }
  }
}

TEST_P(DeviceTest, RouteGivesNoWeightWhenEverySigmoidIsZero) {
  const Routing out{Allocate<int32_t>(2), Allocate<float>(2), 2};
  device().Route(UploadRows({-200, -300, -400}, 3), {ExpertScore::kSigmoid, true}, nullptr, out);
  EXPECT_EQ(Download(out.weights, 2), (std::vector<float>{0, 0}));
}

TEST_P(DeviceTest, RouteSendsPaddingElsewhere) {
  const Routing out{Allocate<int32_t>(6), Allocate<float>(6), 2, Upload<int32_t>({1})};
  device().Route(UploadRows({-1, -0.0F, 0.0F, 1, 2, 3, kNan, kNan, kNan}, 3),
                 {.renormalizes = true}, nullptr, out);
  EXPECT_EQ(Download(out.experts, 6),
            (std::vector{1, 2, kElsewhere, kElsewhere, kElsewhere, kElsewhere}));
  EXPECT_EQ(Download(out.weights, 6), (std::vector<float>{0.5, 0.5, 0, 0, 0, 0}));
}

TEST_P(DeviceTest, RouteGivesDistinctExpertsForBrokenLogits) {
  for (const std::vector<float>& logits :
       {std::vector{kNan, kNan, kNan}, {kNan, kInfinity, 1}, {-kInfinity, kNan, -kInfinity}}) {
    const Routing out{Allocate<int32_t>(3), Allocate<float>(3), 3};
    device().Route(UploadRows(logits, 3), {}, nullptr, out);
    EXPECT_TRUE(std::ranges::is_permutation(Download(out.experts, 3), std::array{0, 1, 2}));
  }
  const Routing out{Allocate<int32_t>(2), Allocate<float>(2), 2};
  for (const ExpertScore score : {ExpertScore::kSoftmax, ExpertScore::kSigmoid}) {
    device().Route(UploadRows({kNan, kNan, kNan, kNan, 1, 2}, 6), {score, true, 1, 3, 1}, nullptr,
                   out);
    EXPECT_EQ(Download(out.experts, 2), (std::vector{5, 4}));
  }
}

void ExpectStableGroups(DeviceTest& test, int expert_count, int rows, int per_row) {
  std::vector<double> chances(expert_count + 1);
  for (size_t index = 0; index < chances.size(); ++index) {
    chances[index] = std::array{10, 0, 30, 1, 0, 5, 2}[index % 7];
  }
  std::discrete_distribution<int32_t> skewed(chances.begin(), chances.end());
  std::vector<int32_t> experts(static_cast<size_t>(rows) * per_row);
  for (int32_t& expert : experts) expert = skewed(test.random()) + kElsewhere;
  const ExpertGroups out{expert_count, test.Allocate<int32_t>(expert_count + 1),
                         test.Allocate<int32_t>(experts.size()),
                         test.Allocate<int32_t>(experts.size())};
  test.device().GroupByExpert(test.Upload(experts), rows, per_row, out);

  std::vector<int32_t> offsets{0};
  std::vector<int32_t> source_rows;
  std::vector<int32_t> slots(experts.size(), kElsewhere);
  for (int expert = 0; expert < expert_count; ++expert) {
    for (int assignment = 0; assignment < rows * per_row; ++assignment) {
      if (experts[assignment] != expert) continue;
      slots[assignment] = static_cast<int32_t>(source_rows.size());
      source_rows.push_back(assignment / per_row);
    }
    offsets.push_back(static_cast<int32_t>(source_rows.size()));
  }
  EXPECT_EQ(test.Download(out.offsets, offsets.size()), offsets);
  EXPECT_EQ(test.Download(out.source_rows, source_rows.size()), source_rows);
  EXPECT_EQ(test.Download(out.slots, slots.size()), slots);
}

TEST_P(DeviceTest, GroupByExpertSortsStablyAndLeavesOutOtherRanks) {
  ExpectStableGroups(*this, 9, 50, 3);
  ExpectStableGroups(*this, 128, 1, 8);
  ExpectStableGroups(*this, 512, 37, 10);
  ExpectStableGroups(*this, 6, 25'001, 4);
}

TEST_P(DeviceTest, CombineExpertsMatchesTheReferenceWhereverTheOutputsLie) {
  constexpr int kRows = 11;
  constexpr int kPerRow = 4;
  constexpr int kWidth = 53;
  constexpr float kScale = 0.25F;
  const std::vector<float> outputs = RandomFloats(kRows * kPerRow * kWidth);
  const std::vector<float> weights = RandomFloats(kRows * kPerRow);
  const std::vector<float> before = RandomFloats(kRows * kWidth);
  std::vector<int32_t> slots(weights.size());
  std::iota(slots.begin(), slots.end(), 0);
  const auto combine = [&] {
    std::vector<float> placed(outputs.size());
    for (size_t index = 0; index < slots.size(); ++index) {
      std::ranges::copy(RowOf(outputs, index, kWidth), &placed[size_t{kWidth} * slots[index]]);
    }
    const Rows out = UploadRows(before, kWidth);
    device().CombineExperts(UploadRows(placed, kWidth), Upload(slots),
                            {nullptr, Upload(weights), kPerRow}, kScale, out);
    return Download(out);
  };

  std::vector<Expected> expected;
  for (size_t index = 0; index < before.size(); ++index) {
    const size_t row = index / kWidth;
    std::vector<float> terms(kPerRow);
    for (size_t choice = 0; choice < kPerRow; ++choice) {
      terms[choice] = RowOf(outputs, row * kPerRow + choice, kWidth)[index % kWidth];
    }
    const Expected sum = reference::Dot(terms, RowOf(weights, row, kPerRow));
    const double value = before[index] + kScale * sum.value;
    expected.push_back({value, kScale * sum.tolerance + kRounding * std::abs(value)});
  }
  const std::vector<float> in_order = combine();
  EXPECT_TRUE(IsNear(in_order, expected));
  std::ranges::shuffle(slots, random());
  EXPECT_TRUE(HasSameBits(combine(), in_order));
}

TEST_P(DeviceTest, CombineExpertsLeavesOutWhatIsElsewhere) {
  constexpr int kPerRow = 10;
  constexpr int kWidth = 300;
  // The first row has two outputs here and the second none. The other weights must not matter.
  std::vector<int32_t> slots(size_t{2} * kPerRow, kElsewhere);
  std::vector<float> weights(slots.size(), kNan);
  std::tie(slots[1], weights[1]) = std::pair(1, 0.5F);
  std::tie(slots[9], weights[9]) = std::pair(0, 2.0F);
  std::vector<float> outputs(size_t{2} * kWidth);
  std::iota(outputs.begin(), outputs.end(), 0.0F);
  std::vector<float> expected(outputs.size(), 7);
  const Rows out = UploadRows(expected, kWidth);
  device().CombineExperts(UploadRows(outputs, kWidth), Upload(slots),
                          {nullptr, Upload(weights), kPerRow}, 1, out);
  for (int index = 0; index < kWidth; ++index) {
    expected[index] += outputs[kWidth + index] / 2 + 2 * outputs[index];
  }
  EXPECT_EQ(Download(out), expected);
}

}  // namespace
}  // namespace conclave::kernels
