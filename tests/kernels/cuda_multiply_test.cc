// The CUDA multiply against the CPU's, and its kernels against each other.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

// The largest relative error of rounding to the 8 bits of bfloat16.
constexpr double kBfloat16Rounding = 0x1p-8;

struct CudaShape {
  int rows;
  int outputs;
  int inputs;
};

testing::Message DescribeShape(CudaShape shape) {
  return testing::Message() << shape.rows << " rows, " << shape.inputs << " to " << shape.outputs;
}

// The CPU's result. Its memory is the host's.
std::vector<float> ProjectOnCpu(const HostMatrix& weight, std::vector<float> in) {
  const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
  const int outputs = weight.format.rows;
  const int inputs = weight.format.columns;
  const int rows = static_cast<int>(in.size()) / inputs;
  std::vector<float> out(static_cast<size_t>(rows) * outputs);
  const DeviceMemory packed =
      cpu->Allocate(cpu->PackedBytes(weight.format), Device::Usage::kFilledAtOnce).value();
  const Projection projection{.weight = cpu->PackMatrix(weight, packed.get()),
                              .out = {out.data(), rows, outputs}};
  cpu->Project({in.data(), rows, inputs}, {&projection, 1});
  return out;
}

std::vector<float> Magnitudes(std::vector<float> values) {
  for (float& value : values) value = std::fabs(value);
  return values;
}

class CudaMultiplyTest : public DeviceTest {
 protected:
  std::vector<float> Project(const HostMatrix& weight, const std::vector<float>& values) {
    const Rows in = UploadRows(values, weight.format.columns);
    const Projection projection{.weight = Pack(weight),
                                .out = AllocateRows(in.count, weight.format.rows)};
    device().Project(in, {&projection, 1});
    return Download(projection.out);
  }

  // Every sum of their products is exact in any order, so a single wrong term shows.
  std::vector<float> SmallIntegers(int count) {
    std::vector<float> values(count);
    uint32_t state = random()();
    for (float& value : values) {
      state = state * 1664525 + 1013904223;
      value = static_cast<float>(state >> 28) - 8;
    }
    return values;
  }

  HostMatrix IntegerMatrix(CudaShape shape) {
    return reference::Encode({Encoding::kBfloat16, shape.outputs, shape.inputs},
                             SmallIntegers(shape.outputs * shape.inputs));
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaMultiplyTest, testing::ValuesIn(DevicesUnderTest()),
                         testing::PrintToStringParamName());

// For what cuBLASLt has no part in.
class CudaKernelsTest : public CudaMultiplyTest {};
INSTANTIATE_TEST_SUITE_P(, CudaKernelsTest, testing::Values(DevicesUnderTest().front()),
                         testing::PrintToStringParamName());

TEST_P(CudaMultiplyTest, DiffersFromTheCpuOnlyByRoundingTheActivations) {
  for (const CudaShape shape : {CudaShape{3, 35, 1001}, {21, 33, 520}, {67, 132, 251}}) {
    SCOPED_TRACE(DescribeShape(shape));
    const MatrixFormat format{Encoding::kBfloat16, shape.outputs, shape.inputs};
    const std::vector<float> weights = RandomFloats(shape.outputs * shape.inputs);
    const std::vector<float> in = RandomFloats(shape.rows * shape.inputs);
    const HostMatrix weight = reference::Encode(format, weights);
    const std::vector<float> cpu = ProjectOnCpu(weight, in);
    const std::vector<float> magnitudes =
        ProjectOnCpu(reference::Encode(format, Magnitudes(weights)), Magnitudes(in));
    // Each addition costs the CPU one rounding, and the tensor cores, which truncate, two.
    const double error = kBfloat16Rounding + 3 * shape.inputs * reference::kRounding;
    std::vector<reference::Expected> expected;
    for (size_t index = 0; index < cpu.size(); ++index) {
      expected.push_back({cpu[index], error * magnitudes[index]});
    }
    EXPECT_TRUE(IsNear(Project(weight, in), expected));
  }
}

TEST_P(CudaMultiplyTest, EqualsTheCpuOnIntegersAtRealHiddenSizes) {
  for (const CudaShape shape :
       {CudaShape{1, 128, 2048}, {9, 24, 7168}, {17, 8, 7168}, {66, 20, 2048}}) {
    SCOPED_TRACE(DescribeShape(shape));
    const HostMatrix weight = IntegerMatrix(shape);
    const std::vector<float> in = SmallIntegers(shape.rows * shape.inputs);
    EXPECT_TRUE(HasSameBits(Project(weight, in), ProjectOnCpu(weight, in)));
  }
}

TEST_P(CudaKernelsTest, ExpertsOfRealSizeEqualTheCpuOnIntegers) {
  constexpr int kRows = 3;
  constexpr int kHidden = 2048;
  constexpr int kInner = 768;
  // Of 128 experts, one in the middle of a lane's share has the rows.
  std::vector<int32_t> offsets(129, kRows);
  std::fill_n(offsets.begin(), 71, 0);
  const ExpertGroups groups{128, Upload(offsets), Upload<int32_t>({0, 1, 2})};
  const HostMatrix gate = IntegerMatrix({kRows, kInner, kHidden});
  const HostMatrix up = IntegerMatrix({kRows, kInner, kHidden});
  const HostMatrix down = IntegerMatrix({kRows, kHidden, kInner});
  std::vector<GatedMatrix> firsts(128);
  std::vector<Matrix> seconds(128);
  firsts[70] = {Pack(gate), Pack(up)};
  seconds[70] = Pack(down);

  const std::vector<float> in = SmallIntegers(kRows * kHidden);
  const Rows hidden = AllocateRows(kRows, kInner);
  device().ProjectGatedGroups(UploadRows(in, kHidden), Upload(firsts), groups, hidden);
  const std::vector<float> gates = ProjectOnCpu(gate, in);
  const std::vector<float> ups = ProjectOnCpu(up, in);
  std::vector<reference::Expected> expected;
  for (size_t index = 0; index < gates.size(); ++index) {
    const double value = ups[index] * (gates[index] / (1 + std::exp(-double{gates[index]})));
    // expf errs by two units, or four roundings, and three more follow. It overflows past 88.
    expected.push_back({value, 7 * reference::kRounding * std::fabs(value) + 1e-30});
  }
  EXPECT_TRUE(IsNear(Download(hidden), expected));

  const std::vector<float> inner = SmallIntegers(kRows * kInner);
  const Rows out = AllocateRows(kRows, kHidden);
  device().ProjectGroups(UploadRows(inner, kInner), Upload(seconds), groups, out);
  EXPECT_TRUE(HasSameBits(Download(out), ProjectOnCpu(down, inner)));
}

TEST_P(CudaKernelsTest, WeightsLoseNoBitAndLargeActivationsDoNotOverflow) {
  constexpr int kSide = 24;
  constexpr float kBeyondFloat16 = 0x1p40F;
  for (const Encoding encoding : kEncodings) {
    const HostMatrix weight = RandomMatrix({encoding, kSide, kSide});
    for (const int rows : {16, kSide}) {
      std::vector<float> in(static_cast<size_t>(rows) * kSide);
      for (int row = 0; row < rows; ++row) in[row * kSide + row] = kBeyondFloat16;
      EXPECT_TRUE(HasSameBits(Project(weight, in), ProjectOnCpu(weight, in)))
          << EncodingName(encoding) << ", " << rows << " rows";
    }
  }
}

TEST_P(CudaMultiplyTest, ManyProjectionsKeepTheirBiasesScalesAndAccumulation) {
  constexpr int kInputs = 264;
  for (const int rows : {2, 20, 66}) {
    const std::vector<float> in = SmallIntegers(rows * kInputs);
    std::vector<Projection> projections;
    std::vector<std::vector<float>> expected;
    for (const int outputs : {128, 4, 20, 8, 12}) {
      const HostMatrix weight = IntegerMatrix({rows, outputs, kInputs});
      const std::vector<float> bias = SmallIntegers(outputs);
      const std::vector<float> before = SmallIntegers(rows * outputs);
      const bool has_bias = projections.size() % 2 == 1;
      const bool accumulate = projections.size() >= 2;
      projections.push_back({Pack(weight), has_bias ? Upload(bias) : nullptr,
                             UploadRows(before, outputs), 0.25F, accumulate});
      std::vector<float>& out = expected.emplace_back(ProjectOnCpu(weight, in));
      for (size_t index = 0; index < out.size(); ++index) {
        out[index] = (out[index] + (has_bias ? bias[index % outputs] : 0)) / 4 +
                     (accumulate ? before[index] : 0);
      }
    }
    device().Project(UploadRows(in, kInputs), projections);
    for (size_t index = 0; index < projections.size(); ++index) {
      EXPECT_EQ(Download(projections[index].out), expected[index])
          << rows << " rows, projection " << index;
    }
  }
}

TEST_P(CudaKernelsTest, EveryKernelGivesTheSameBits) {
  constexpr CudaShape kShape{70, 35, 520};
  const std::vector<float> values = RandomFloats(kShape.rows * kShape.inputs, 0.1F);
  const Rows in = UploadRows(values, kShape.inputs);
  std::vector<float> shifted_values(1);
  shifted_values.insert(shifted_values.end(), values.begin(), values.end());
  const Rows unaligned{Upload(shifted_values) + 1, in.count, in.width};
  std::vector<int32_t> source_rows(kShape.rows);
  std::iota(source_rows.begin(), source_rows.end(), 0);

  for (size_t index = 0; index < kWeightEncodings.size(); ++index) {
    const Encoding up = kWeightEncodings[(index + 1) % kWeightEncodings.size()];
    const GatedMatrix weight{
        Pack(RandomMatrix(kWeightEncodings[index], kShape.outputs, kShape.inputs)),
        Pack(RandomMatrix(up, kShape.outputs, kShape.inputs)),
        index % 2 == 0 ? Activation::kSilu : Activation::kGeluTanh};
    SCOPED_TRACE(Describe(weight.gate.format));
    const auto dense = [&](Rows rows, int batch) {
      const Rows out = AllocateRows(kShape.rows, kShape.outputs);
      for (int row = 0; row < kShape.rows; row += batch) {
        const int count = std::min(batch, kShape.rows - row);
        device().ProjectGated(rows.slice(row, count), weight, out.slice(row, count));
      }
      return Download(out);
    };
    // Idle experts lower the mean count, by which the kernel is chosen.
    const auto grouped = [&](int experts) {
      std::vector<int32_t> offsets(experts + 1, kShape.rows);
      offsets[0] = 0;
      const Rows out = AllocateRows(kShape.rows, kShape.outputs);
      device().ProjectGatedGroups(in, Upload(std::vector{weight}),
                                  {experts, Upload(offsets), Upload(source_rows)}, out);
      return Download(out);
    };
    const std::vector<float> streamed = dense(in, 16);
    EXPECT_TRUE(HasSameBits(dense(unaligned, kShape.rows), streamed)) << "unaligned";
    EXPECT_TRUE(HasSameBits(dense(in, 63), streamed)) << "tiled, a block for each segment";
    EXPECT_TRUE(HasSameBits(grouped(1), streamed)) << "tiled, segments in turn";
    EXPECT_TRUE(HasSameBits(grouped(40), streamed)) << "streamed groups";
  }
}

TEST_P(CudaKernelsTest, NanStaysInItsRow) {
  constexpr int kInputs = 72;
  const HostMatrix weight = RandomMatrix({Encoding::kBfloat16, 5, kInputs});
  for (const int rows : {3, 20}) {
    std::vector<float> in = RandomFloats(rows * kInputs);
    // Where the row before it would look for its padding.
    in[kInputs] = kNan;
    const std::vector<float> out = Project(weight, in);
    for (size_t index = 0; index < out.size(); ++index) {
      EXPECT_EQ(std::isnan(out[index]), index / 5 == 1) << rows << " rows, value " << index;
    }
  }
}

// The FP8 multiplies of cuBLASLt and CUTLASS, with the kernels around them.
class CudaFloat8Test : public CudaMultiplyTest {
 protected:
  static constexpr int kBlock = 128;
  static constexpr int kInputs = 5 * kBlock;
  static constexpr int kOutputs = kBlock + 16;

  // `given` is 3% off `rounded`, to which FP8 brings it back and bfloat16 does not.
  struct Activations {
    std::vector<float> given;
    std::vector<float> rounded;
  };

  void SetUp() override {
    // A real card ignores this.
    setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90", 1);
    CudaMultiplyTest::SetUp();
    if (IsSkipped()) return;
    if (device().description().find("sm_90") == std::string_view::npos) {
      GTEST_SKIP() << "it needs a Hopper card";
    }
    ASSERT_TRUE(IsOk(gpu().AdmitFloat8Library(MultiplyKind::kDense)));
    ASSERT_TRUE(IsOk(gpu().AdmitFloat8Library(MultiplyKind::kGrouped)));
  }

  void TearDown() override {
    CudaMultiplyTest::TearDown();
    unsetenv("CONCLAVE_CUDA_HOST_CAPABILITY");
  }

  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }

  HostMatrix BlockMatrix(Grouping group = {kBlock, kBlock}) {
    return RandomMatrix({Encoding::kFloat8, kOutputs, kInputs, group});
  }

  // Integers up to 14 are E4M3 codes once the largest is scaled to 448. A block's unit is not a
  // power of two, but its scale needs few bits.
  Activations RandomActivations(int rows) {
    Activations in;
    for (int block = 0; block < rows * kInputs / kBlock; ++block) {
      const float unit = static_cast<float>(1 + random()() % 7) / 512;
      const size_t largest = random()() % kBlock;
      for (size_t column = 0; column < kBlock; ++column) {
        const float code = column == largest ? -14 : static_cast<float>(random()() % 27) - 13;
        in.rounded.push_back(code * unit);
        in.given.push_back(code * unit * (column == largest ? 1 : 1.03F));
      }
    }
    return in;
  }

  // FP8 tensor cores keep about 13 bits of each term and sum within a block.
  static std::vector<reference::Expected> Expect(const HostMatrix& weight, reference::Floats row) {
    std::vector<reference::Expected> expected(weight.format.rows);
    for (int output = 0; output < weight.format.rows; ++output) {
      const std::vector<float> weights = reference::DecodeRow(weight, output);
      for (size_t column = 0; column < row.size(); ++column) {
        expected[output].value += double{weights[column]} * row[column];
        expected[output].tolerance += 0x1p-10 * std::fabs(weights[column] * row[column]);
      }
    }
    return expected;
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaFloat8Test, testing::Values(DevicesUnderTest().back()),
                         testing::PrintToStringParamName());

TEST_P(CudaFloat8Test, DenseLayersRoundAllButTheirLastRowsToFloat8) {
  constexpr int kRows = 83;
  for (const Grouping group : {Grouping{kBlock, kBlock, ScaleType::kFloat16},
                               {1 << 20, 1 << 20},
                               {kBlock, 2 * kBlock, ScaleType::kFloat8}}) {
    const HostMatrix weight = BlockMatrix(group);
    SCOPED_TRACE(Describe(weight.format));
    const Activations in = RandomActivations(kRows);
    const std::vector<float> out = Project(weight, in.given);
    for (const int row : {0, 1, 42, 79}) {
      EXPECT_TRUE(
          IsNear(RowOf(out, row, kOutputs), Expect(weight, RowOf(in.rounded, row, kInputs))))
          << "row " << row;
    }
    const std::vector<float> last_rows(in.given.end() - 3 * ptrdiff_t{kInputs}, in.given.end());
    EXPECT_TRUE(HasSameBits(std::span(out).last(size_t{3} * kOutputs), Project(weight, last_rows)));
  }
}

TEST_P(CudaFloat8Test, AReplayedStepOfExpertsFollowsTheCountsOnTheDevice) {
  constexpr int kSlots = 70;
  const HostMatrix weights[] = {BlockMatrix(), BlockMatrix({kBlock, kBlock, ScaleType::kBfloat16})};
  const Matrix packed[] = {Pack(weights[0]), Pack(weights[1])};
  const std::vector<GatedMatrix> firsts{
      {packed[0], packed[1], Activation::kSilu}, {}, {packed[1], packed[0], Activation::kGeluTanh}};
  std::vector<int32_t> source_rows(kSlots);
  std::iota(source_rows.rbegin(), source_rows.rend(), 0);
  const ExpertGroups groups{3, Allocate<int32_t>(4), Upload(source_rows), nullptr, true};
  const Activations in = RandomActivations(kSlots);
  const Rows given = UploadRows(in.given, kInputs);
  const Rows gated = AllocateRows(kSlots, kOutputs);
  const Rows plain = AllocateRows(kSlots, kOutputs);
  const GatedMatrix* gated_table = Upload(firsts);
  const Matrix* table = Upload<Matrix>({packed[0], {}, packed[1]});
  const auto queue = [&] {
    device().ProjectGatedGroups(given, gated_table, groups, gated);
    device().ProjectGroups(given, table, groups, plain);
    return absl::OkStatus();
  };
  const std::unique_ptr<CudaGraph> graph = gpu().Capture(queue).value();

  // Each uses more slots than the one before.
  for (const std::vector<int32_t>& offsets :
       {std::vector{0, 0, 0, 0}, {0, 0, 0, 2}, {0, 5, 5, 9}, {0, 1, 1, kSlots}}) {
    device().Upload(std::as_bytes(std::span(offsets)),
                    reinterpret_cast<std::byte*>(groups.offsets));
    graph->Replay();
    const std::vector<float> gated_out = Download(gated);
    const std::vector<float> plain_out = Download(plain);
    for (const int slot : {0, 1, 4, 5, 8, 9, kSlots - 1}) {
      SCOPED_TRACE(testing::Message() << "slot " << slot << " of " << offsets.back());
      if (slot >= offsets.back()) {
        EXPECT_TRUE(std::isnan(RowOf(gated_out, slot, kOutputs)[0]));
        EXPECT_TRUE(std::isnan(RowOf(plain_out, slot, kOutputs)[0]));
        continue;
      }
      const size_t own = slot < offsets[1] ? 0 : 1;
      const auto source = RowOf(in.rounded, source_rows[slot], kInputs);
      EXPECT_TRUE(IsNear(RowOf(gated_out, slot, kOutputs),
                         reference::Gate(firsts[2 * own].activation, Expect(weights[own], source),
                                         Expect(weights[1 - own], source))));
      EXPECT_TRUE(IsNear(RowOf(plain_out, slot, kOutputs),
                         Expect(weights[own], RowOf(in.rounded, slot, kInputs))));
    }
  }
}

TEST_P(CudaFloat8Test, TheRowsOfTheWholeGroupDecideWhetherExpertsHaveMany) {
  constexpr int kSlots = 20;
  const HostMatrix weight = BlockMatrix();
  const Matrix* table = Upload<Matrix>({Pack(weight), {}});
  const Activations in = RandomActivations(kSlots);
  ExpertGroups groups{
      .experts = 2, .offsets = Upload<int32_t>({0, kSlots, kSlots}), .are_block_float8 = true};
  const auto rounds_to_float8 = [&] {
    const Rows out = AllocateRows(kSlots, kOutputs);
    device().ProjectGroups(UploadRows(in.given, kInputs), table, groups, out);
    return IsNear(RowOf(Download(out), 0, kOutputs), Expect(weight, RowOf(in.rounded, 0, kInputs)));
  };
  EXPECT_FALSE(rounds_to_float8());
  groups.absent_assignments = kSlots;
  EXPECT_TRUE(rounds_to_float8());
}

TEST_P(CudaFloat8Test, ZerosStayZerosAndWhatIsNotFiniteSpoilsOnlyItsRow) {
  std::vector<float> in = RandomFloats(80 * kInputs);
  std::fill_n(in.begin(), kInputs, 0);
  in[2 * kInputs + 200] = kNan;
  in[4 * kInputs - 1] = kInfinity;
  const std::vector<float> out = Project(BlockMatrix(), in);
  for (size_t index = 0; index < out.size(); ++index) {
    const size_t row = index / kOutputs;
    ASSERT_EQ(std::isnan(out[index]), row == 2 || row == 3) << "value " << index;
    ASSERT_EQ(out[index] == 0, row == 0) << "value " << index;
  }
}

TEST_P(CudaFloat8Test, OtherFormatsStayWithTheOwnKernels) {
  constexpr int kRows = 80;
  const std::vector<float> in = RandomFloats(kRows * kInputs);
  // No library takes so few rows, and the own kernels give a row the same bits in any batch.
  const auto first_row = [&](const HostMatrix& weight) {
    return Project(weight, {in.begin(), in.begin() + kInputs});
  };
  for (const Grouping group :
       {Grouping{1, kBlock}, {kBlock, 64}, {kBlock, kBlock, ScaleType::kFloat32, false, true}}) {
    const HostMatrix weight = BlockMatrix(group);
    EXPECT_TRUE(HasSameBits(RowOf(Project(weight, in), 0, kOutputs), first_row(weight)))
        << Describe(weight.format);
  }

  const HostMatrix odd = BlockMatrix({1, kBlock});
  const Matrix* table = Upload<Matrix>({Pack(odd), Pack(BlockMatrix())});
  const Rows out = AllocateRows(kRows, kOutputs);
  device().ProjectGroups(UploadRows(in, kInputs), table, {2, Upload<int32_t>({0, 1, 40})}, out);
  EXPECT_TRUE(HasSameBits(RowOf(Download(out), 0, kOutputs), first_row(odd)));
}

}  // namespace
}  // namespace conclave::kernels
