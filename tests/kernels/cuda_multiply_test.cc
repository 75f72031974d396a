// The CUDA multiply against the CPU's, and its kernels against each other.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/narrow_float.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/multiply/multiply.h"
#include "tests/kernels/cuda_multiply_fixture.h"

namespace conclave::kernels {
namespace {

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

class CudaMultiplyTest : public CudaMultiplyFixture {
 protected:
  // Those with decoders of their own.
  std::vector<HostMatrix> UsualMatrices(int outputs, int inputs) {
    const auto of = [&](Encoding encoding, Grouping group) {
      return RandomMatrix({encoding, outputs, inputs, group});
    };
    return {of(Encoding::kBfloat16, {}),
            of(Encoding::kFloat8, {16, 128}),
            of(Encoding::kFloat8, {1, 64, ScaleType::kBfloat16}),
            of(Encoding::kFloat8, {32, 32, ScaleType::kExponent}),
            of(Encoding::kInt4, {1, 32, ScaleType::kFloat16, true}),
            of(Encoding::kInt4, {1, 96, ScaleType::kFloat32}),
            Float4Matrix(outputs, inputs, ScaleType::kExponent),
            Float4Matrix(outputs, inputs, ScaleType::kFloat8)};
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
  for (const CudaShape shape : {CudaShape{3, 35, 1001}, {21, 33, 520}, {131, 132, 251}}) {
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
  for (const int rows : {2, 20, 130}) {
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

// A row of inputs that has a single one shows a single weight.
TEST_P(CudaKernelsTest, TheUsualQuantizedWeightsAreNotRounded) {
  constexpr int kOutputs = 19;
  constexpr int kInputs = 192;
  std::vector<float> in(size_t{kInputs} * kInputs);
  for (int row = 0; row < kInputs; ++row) in[row * kInputs + row] = 1;
  for (const HostMatrix& weight : UsualMatrices(kOutputs, kInputs)) {
    std::vector<reference::Expected> expected;
    for (const float value : ProjectOnCpu(weight, in)) {
      expected.push_back({value, 4 * reference::kRounding * std::fabs(value)});
    }
    EXPECT_TRUE(IsNear(Project(weight, in), expected)) << Describe(weight.format);
  }
}

TEST_P(CudaKernelsTest, Float4ScalesOfAnySizeAndSignAreRight) {
  constexpr int kInputs = 64;
  std::vector<float> in(kInputs);
  in[3] = 1;
  for (const auto& [type, scale] : {std::pair{ScaleType::kExponent, 40},
                                    {ScaleType::kExponent, 160},
                                    {ScaleType::kExponent, 161},
                                    {ScaleType::kFloat8, 0xB8}}) {
    HostMatrix weight = Float4Matrix(16, kInputs, type);
    std::ranges::fill(weight.scales, std::byte(scale));
    std::vector<reference::Expected> expected;
    for (const float value : ProjectOnCpu(weight, in)) {
      expected.push_back({value, kBfloat16Rounding * std::fabs(value)});
    }
    EXPECT_TRUE(IsNear(Project(weight, in), expected)) << scale;
  }
}

// The segments are of 4 and 3 steps, so they take trips of every length.
TEST_P(CudaKernelsTest, SmallFloat8BlocksAreExactWhateverTheirExponents) {
  constexpr int kInputs = 64;
  std::vector<float> in(kInputs);
  in[35] = 1;
  for (const int exponent : {40, 134, 135, 200}) {
    HostMatrix weight =
        RandomMatrix({Encoding::kFloat8, 48, kInputs, {32, 32, ScaleType::kExponent}});
    weight.scales[1] = std::byte(exponent);
    EXPECT_EQ(Project(weight, in), ProjectOnCpu(weight, in)) << exponent;
  }
}

TEST_P(CudaKernelsTest, EveryKernelGivesTheSameBitsFromBfloat16Rows) {
  constexpr CudaShape kShape{19, 19, 448};
  const std::vector<float> values = RandomFloats(kShape.rows * kShape.inputs, 0.1F);
  const Rows narrow = UploadRows(values, kShape.inputs, Encoding::kBfloat16);
  const Rows wide = UploadRows(values, kShape.inputs);
  std::vector<HostMatrix> ups = UsualMatrices(kShape.outputs, kShape.inputs);
  std::vector<HostMatrix> gates = UsualMatrices(kShape.outputs, kShape.inputs);
  for (const Encoding encoding : kWeightEncodings) {
    if (encoding == Encoding::kBfloat16) continue;
    const MatrixFormat format =
        FormatOf(encoding, kShape.outputs, kShape.inputs,
                 {3, 24, ScaleType::kFloat16, true, encoding == Encoding::kInt4});
    ups.push_back(RandomMatrix(format));
    gates.push_back(RandomMatrix(format));
  }
  for (size_t index = 0; index < ups.size(); ++index) {
    SCOPED_TRACE(Describe(ups[index].format));
    const GatedMatrix weight{Pack(gates[index]), Pack(ups[index])};
    const auto run = [&](Rows in, int batch) {
      const Rows out = AllocateRows(kShape.rows, kShape.outputs);
      for (int row = 0; row < kShape.rows; row += batch) {
        const int count = std::min(batch, kShape.rows - row);
        device().ProjectGated(in.slice(row, count), weight, out.slice(row, count));
      }
      return Download(out);
    };
    const std::vector<float> gathered = run(wide, 16);
    EXPECT_TRUE(HasSameBits(run(narrow, 8), gathered)) << "streamed, up to 8 rows";
    EXPECT_TRUE(HasSameBits(run(narrow, 16), gathered)) << "streamed";
    EXPECT_TRUE(HasSameBits(run(narrow, kShape.rows), gathered)) << "tiled";
  }
}

TEST_P(CudaKernelsTest, OutputsOfEitherTypeAreRoundedOnce) {
  constexpr MatrixFormat kFormat{Encoding::kInt4, 21, 64, {1, 32}};
  for (const int rows : {3, 18}) {
    SCOPED_TRACE(testing::Message() << rows << " rows");
    ExpectOneRoundingOfEachMultiply(rows, RandomMatrix(kFormat), RandomMatrix(kFormat));
  }
  const HostMatrix table = RandomMatrix(kFormat);
  const Rows out = UploadRows(std::vector<float>(64), 64, Encoding::kBfloat16);
  device().Embed(Pack(table), Upload<int32_t>({20}), 1, out);
  EXPECT_TRUE(HasSameBits(Download(out), Narrowed(reference::DecodeRow(table, 20))));
}

TEST_P(CudaKernelsTest, EachPartOfARowHasItsOwnMatrix) {
  constexpr int kParts = 3;
  constexpr int kRows = 18;
  constexpr int kInputs = 64;
  constexpr int kOutputs = 20;
  // Each part is followed by values that are not its own.
  constexpr int kInPart = kInputs + 8;
  constexpr int kOutPart = kOutputs + 1;
  const std::vector<float> in = SmallIntegers(kRows * kParts * kInPart);
  std::vector<Matrix> table;
  std::vector<float> expected(size_t{kRows} * kParts * kOutPart);
  for (int part = 0; part < kParts; ++part) {
    const HostMatrix weight = IntegerMatrix({1, kOutputs, kInputs});
    table.push_back(Pack(weight));
    for (int row = 0; row < kRows; ++row) {
      const auto own = RowOf(in, row * kParts + part, kInPart).first(kInputs);
      std::ranges::copy(ProjectOnCpu(weight, {own.begin(), own.end()}),
                        &expected[static_cast<size_t>(row * kParts + part) * kOutPart]);
    }
  }
  for (const bool tiled : {false, true}) {
    const Rows out = UploadRows(std::vector<float>(expected.size()), kOutputs);
    const cuda::MultiplyJob job{.in = {UploadRows(in, kInPart, Encoding::kBfloat16).data, kRows,
                                       kInputs, Encoding::kBfloat16},
                                .rows = kRows,
                                .projections = {{.out = out}},
                                .table = Upload(table),
                                .parts = kParts,
                                .in_strides = {int64_t{kParts} * kInPart, kInPart},
                                .out_strides = {int64_t{kParts} * kOutPart, kOutPart}};
    if (tiled) {
      cuda::MultiplyTiled(gpu().stream(), {.multiprocessors = 2}, job);
    } else {
      cuda::MultiplyStreamed(gpu().stream(), 1, job);
    }
    EXPECT_EQ(Download(out.floats(), expected.size()), expected) << (tiled ? "tiled" : "streamed");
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

}  // namespace
}  // namespace conclave::kernels
