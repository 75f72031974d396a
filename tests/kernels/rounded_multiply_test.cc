// The CPU's multiplies with activations rounded to integers, on each instruction set.
#include <algorithm>
#include <cmath>

#include "tests/kernels/cpu_devices.h"

namespace conclave::kernels {
namespace {

constexpr int kBlock = 32;
constexpr std::array<float, 16> kFp4 = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                        -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

constexpr MatrixFormat kRoundedFormats[] = {
    {Encoding::kInt4, 67, 96, {1, 32, ScaleType::kFloat16}},
    {Encoding::kInt4, 130, 320, {1, 128, ScaleType::kBfloat16, true}},
    {Encoding::kInt4, 5, 256, {1, 64, ScaleType::kFloat16, true, true}},
    {Encoding::kInt4, 64, 64, {1, 1 << 20, ScaleType::kFloat32}},
    {Encoding::kTable4, 141, 96, {1, 32, ScaleType::kExponent}},
    {Encoding::kTable4, 33, 160, {1, 16, ScaleType::kFloat8}},
    {Encoding::kTable4, 17, 160, {1, 48, ScaleType::kFloat32, false, true}}};

class RoundedTest : public DeviceTest {
 protected:
  // A table is FP4's, divided by a scale for the whole matrix.
  HostMatrix RandomWeight(const MatrixFormat& format) {
    HostMatrix weight = RandomMatrix(format);
    std::ranges::transform(kFp4, weight.table.begin(), [](float value) { return value / 0.7F; });
    return weight;
  }

  struct Inputs {
    std::vector<float> given;
    std::vector<float> rounded;
  };

  // Each block has a step of its own. Its inputs are up to 0.45 steps away from whole multiples,
  // except for the largest, which is 127 of them.
  Inputs InputsNearSteps(const HostMatrix& weight, int rows) {
    const int columns = weight.format.columns;
    Inputs inputs{std::vector<float>(rows * columns), std::vector<float>(rows * columns)};
    std::uniform_real_distribution<float> error(-0.45F, 0.45F);
    for (int first = 0; first < rows * columns; first += kBlock) {
      const float step = std::ldexp(1.0F, -static_cast<int>(5 + random()() % 3));
      const int largest = first + static_cast<int>(random()() % kBlock);
      for (int index = first; index < first + kBlock; ++index) {
        const int column = index % columns;
        const int place =
            weight.format.group.is_permuted ? index - column + weight.input_order[column] : index;
        const float code = static_cast<float>(random()() % 253) - 126;
        inputs.rounded[place] = step * (index == largest ? std::copysign(127.0F, code) : code);
        inputs.given[place] =
            inputs.rounded[place] + (index == largest ? 0 : step * error(random()));
      }
    }
    return inputs;
  }

  void ExpectProduct(const HostMatrix& weight, const Inputs& inputs) {
    const auto [encoding, outputs, columns, group] = weight.format;
    const std::vector<float> out = Project(weight, inputs.given);
    for (size_t row = 0; row < out.size() / outputs; ++row) {
      ASSERT_TRUE(IsNear(
          RowOf(out, row, outputs),
          reference::Project(weight, RowOf(inputs.rounded, row, columns), Encoding::kFloat32)))
          << Describe(weight.format) << ", row " << row << " of " << out.size() / outputs;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, RoundedTest, testing::ValuesIn(CpuDevices(Activations::kRounded)),
                         testing::PrintToStringParamName());

TEST_P(RoundedTest, ProjectsTheNearestSteps) {
  for (const MatrixFormat& format : kRoundedFormats) {
    const HostMatrix weight = RandomWeight(format);
    for (const int rows : {1, 2, 3, 4, 5, 6, 53})
      ExpectProduct(weight, InputsNearSteps(weight, rows));
  }
}

TEST_P(RoundedTest, TheLargestCodesOverflowNoSum) {
  for (const MatrixFormat& format : kRoundedFormats) {
    HostMatrix weight = RandomWeight(format);
    std::ranges::fill(weight.values, std::byte(format.encoding == Encoding::kInt4 ? 0xFF : 0x77));
    std::ranges::fill(weight.zero_points, 0);
    for (const float input : {3.0F, -3.0F, 0.0F}) {
      const std::vector<float> in(format.columns, input);
      ExpectProduct(weight, {in, in});
    }
  }
}

TEST_P(RoundedTest, AnInputThatIsNotFiniteSpoilsItsOwnRowAlone) {
  for (const MatrixFormat& format : kRoundedFormats) {
    for (const float broken : {kNan, -kNan, kInfinity, -kInfinity}) {
      std::vector<float> in = RandomFloats(3 * format.columns);
      in[format.columns + random()() % format.columns] = broken;
      const std::vector<float> out = Project(RandomWeight(format), in);
      for (size_t index = 0; index < out.size(); ++index) {
        ASSERT_EQ(std::isfinite(out[index]), index / format.rows != 1) << Describe(format);
      }
    }
  }
}

TEST_P(RoundedTest, OtherWeightsTakeTheInputsAsTheyAre) {
  for (const MatrixFormat& format : std::initializer_list<MatrixFormat>{
           {Encoding::kTable4, 9, 128, {1, 64, ScaleType::kFloat32}},  // a random table, as for NF4
           {Encoding::kInt8, 9, 64, {1, 32, ScaleType::kFloat16}},
           {Encoding::kInt4, 9, 72, {1, 32, ScaleType::kFloat16}},
           {Encoding::kInt4, 9, 64, {1, 16, ScaleType::kFloat16}},
           {Encoding::kInt4, 9, 64, {4, 32, ScaleType::kFloat16}}}) {
    const std::vector<float> in = RandomFloats(3 * format.columns);
    ExpectProduct(RandomMatrix(format), {in, in});
  }
}

TEST_P(RoundedTest, ExpertsOfAnyMixEqualEachRowAlone) {
  constexpr int kRows = 20;
  constexpr int kWidth = 96;
  constexpr int kHidden = 160;
  const std::vector<int32_t> offsets{0, 0, 61, 62, 64, 67, 71, 76, 83, 83};
  const int experts = static_cast<int>(offsets.size()) - 1;
  const int slots = offsets.back();
  size_t turn = 0;
  const auto next_weight = [&](int outputs, int inputs) {
    const size_t kind = turn++ % (std::size(kRoundedFormats) + 1);
    if (kind == 0) return Pack(RandomMatrix({Encoding::kBfloat16, outputs, inputs}));
    const MatrixFormat& like = kRoundedFormats[kind - 1];
    return Pack(RandomWeight({like.encoding, outputs, inputs, like.group}));
  };
  std::vector<GatedMatrix> firsts;
  std::vector<Matrix> seconds;
  for (int expert = 0; expert < experts; ++expert) {
    firsts.push_back({next_weight(kWidth, kHidden), next_weight(kWidth, kHidden)});
    seconds.push_back(next_weight(kHidden, kWidth));
  }
  std::vector<int32_t> source_rows(slots);
  for (int32_t& row : source_rows) row = static_cast<int32_t>(random()() % kRows);
  const ExpertGroups groups{experts, Upload(offsets), Upload(source_rows)};
  const Rows in = UploadRows(RandomFloats(kRows * kHidden), kHidden);
  const Rows hidden = AllocateRows(slots, kWidth);
  const Rows out = AllocateRows(slots, kHidden);
  device().ProjectGatedGroups(in, Upload(firsts), groups, hidden);
  device().ProjectGroups(hidden, Upload(seconds), groups, out);

  const Rows hidden_alone = AllocateRows(1, kWidth);
  const Rows out_alone = AllocateRows(slots, kHidden);
  for (int expert = 0; expert < experts; ++expert) {
    for (int slot = offsets[expert]; slot < offsets[expert + 1]; ++slot) {
      device().ProjectGated(in.slice(source_rows[slot], 1), firsts[expert], hidden_alone);
      const Projection second{.weight = seconds[expert], .out = out_alone.slice(slot, 1)};
      device().Project(hidden_alone, {&second, 1});
    }
  }
  const std::vector<float> found = Download(out);
  EXPECT_TRUE(std::ranges::all_of(found, [](float value) { return std::isfinite(value); }));
  EXPECT_TRUE(HasSameBits(found, Download(out_alone)));
}

}  // namespace
}  // namespace conclave::kernels
