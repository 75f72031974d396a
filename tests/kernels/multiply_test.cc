#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

using reference::Expected;
using reference::kRounding;

struct Shape {
  int rows;
  int outputs;
  int inputs;
};

// Around the edges of the CPU's vectors, panels, strips, tiles and blocks of rows, then of the
// GPU's fragments, steps, segments and tiles.
constexpr Shape kShapes[] = {{0, 5, 3},    {1, 1, 1},    {1, 257, 67}, {2, 130, 33},  {3, 64, 8},
                             {4, 33, 15},  {5, 17, 40},  {7, 70, 9},   {13, 16, 300}, {101, 37, 5},
                             {9, 19, 328}, {17, 259, 8}, {18, 9, 264}, {65, 3, 72}};

// What a device's multiplies should give, by its stated roundings.
class MultiplyReference {
 public:
  explicit MultiplyReference(const DeviceFactory& device)
      : tensor_cores_(device.uses_tensor_cores) {}

  std::vector<Expected> Project(const HostMatrix& weight, reference::Floats in) const {
    return Widen(Unwidened(weight, in));
  }

  std::vector<Expected> ProjectGated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation, reference::Floats in) const {
    return Widen(reference::Gate(activation, Unwidened(gate, in), Unwidened(up, in)));
  }

 private:
  std::vector<Expected> Unwidened(const HostMatrix& weight, reference::Floats in) const {
    const Encoding operands = tensor_cores_ ? Encoding::kBfloat16 : Encoding::kFloat32;
    std::vector<float> rounded(in.begin(), in.end());
    for (float& value : rounded) value = reference::RoundTo(operands, value);
    return reference::Project(weight, rounded,
                              ScalesSums(weight.format) ? Encoding::kFloat32 : operands);
  }

  // Tensor cores then take the codes as they are, so no weight is rounded.
  static bool ScalesSums(const MatrixFormat& format) {
    if (format.encoding != Encoding::kFloat8 && format.encoding != Encoding::kInt4) return false;
    const int multiple = format.encoding == Encoding::kFloat8 ? 64 : 32;
    return format.group.columns % multiple == 0 || format.column_groups() == 1;
  }

  // A weight is up to three terms, each with its own addition, and tensor cores truncate their
  // sums, which errs twice as far as rounding.
  std::vector<Expected> Widen(std::vector<Expected> expected) const {
    for (Expected& output : expected) output.tolerance *= tensor_cores_ ? 3 * 2 : 1;
    return expected;
  }

  bool tensor_cores_;
};

Encoding NthEncoding(size_t index) { return kWeightEncodings[index % kWeightEncodings.size()]; }

Activation NthActivation(size_t index) {
  return index % 2 == 0 ? Activation::kSilu : Activation::kGeluTanh;
}

void ExpectExactEmbedding(DeviceTest& test, const HostMatrix& table) {
  std::vector<int32_t> tokens(table.format.rows);
  std::iota(tokens.rbegin(), tokens.rend(), 0);
  const Rows out = test.AllocateRows(table.format.rows, table.format.columns);
  test.device().Embed(test.Pack(table), test.Upload(tokens), 12, out);

  std::vector<float> expected;
  for (const int32_t token : tokens) {
    for (const float value : reference::DecodeRow(table, token)) expected.push_back(12 * value);
  }
  EXPECT_TRUE(HasSameBits(test.Download(out), expected)) << Describe(table.format);
}

void ExpectProjection(DeviceTest& test, const HostMatrix& weight, int rows) {
  const int inputs = weight.format.columns;
  const std::vector<float> in = test.RandomFloats(rows * inputs);
  const Projection projection{.weight = test.Pack(weight),
                              .out = test.AllocateRows(rows, weight.format.rows)};
  test.device().Project(test.UploadRows(in, inputs), {&projection, 1});

  const std::vector<float> out = test.Download(projection.out);
  const MultiplyReference expected(DeviceTest::GetParam());
  for (int row = 0; row < rows; ++row) {
    ASSERT_TRUE(IsNear(RowOf(out, row, weight.format.rows),
                       expected.Project(weight, RowOf(in, row, inputs))))
        << Describe(weight.format) << ", row " << row << " of " << rows;
  }
}

TEST_P(DeviceTest, EmbedReturnsEveryPackedValueExactly) {
  for (const Encoding encoding : kWeightEncodings) {
    for (const Shape shape : kShapes) {
      ExpectExactEmbedding(*this, RandomMatrix(encoding, shape.outputs, shape.inputs));
    }
  }
}

// Subnormals and both zeros among them.
TEST_P(DeviceTest, EveryByteIsReadAsACodeAndAsAScale) {
  HostMatrix table = RandomMatrix({Encoding::kFloat8, 254, 8, {1, 8, ScaleType::kFloat8}});
  const auto finite = [](size_t index) { return std::byte(index % 127 + index / 127 % 2 * 128); };
  for (size_t index = 0; index < table.values.size(); ++index) table.values[index] = finite(index);
  for (size_t row = 0; row < table.scales.size(); ++row) table.scales[row] = finite(row);
  ExpectExactEmbedding(*this, table);

  table = RandomMatrix({Encoding::kTable4, 255, 8, {1, 8, ScaleType::kExponent}});
  for (float& entry : table.table) entry /= 128;
  for (size_t row = 0; row < table.scales.size(); ++row) table.scales[row] = std::byte(row);
  ExpectExactEmbedding(*this, table);
}

TEST_P(DeviceTest, PackedWeightsKeepTheirStoredWidth) {
  for (const Encoding encoding : kWeightEncodings) {
    for (const Grouping group : kGroupings) {
      const MatrixFormat format = FormatOf(encoding, 49155, 1024, group);
      EXPECT_LT(device().PackedBytes(format), format.bytes() + format.bytes() / 100)
          << Describe(format);
      EXPECT_EQ(device().PackedBytes(FormatOf(encoding, 3, 5, group)) % kDeviceAlignment, 0);
    }
  }
}

TEST_P(DeviceTest, ProjectMatchesTheReference) {
  for (const Encoding encoding : kWeightEncodings) {
    for (const Shape shape : kShapes) {
      ExpectProjection(*this, RandomMatrix(encoding, shape.outputs, shape.inputs), shape.rows);
    }
  }
}

TEST_P(DeviceTest, ProjectTakesEveryGroupingOfEveryQuantizedEncoding) {
  // One batch for each of the device's two ways to multiply. A GPU may be emulated.
  const Shape many = device().kind() == "cpu" ? Shape{3, 67, 531} : Shape{17, 19, 280};
  for (const Encoding encoding : kWeightEncodings) {
    if (!IsQuantized(encoding)) continue;
    for (const Grouping group : kGroupings) {
      const HostMatrix weight = RandomMatrix(FormatOf(encoding, many.outputs, many.inputs, group));
      for (const int rows : {1, many.rows}) ExpectProjection(*this, weight, rows);
    }
  }
}

TEST_P(DeviceTest, EachProjectionHasItsOwnBiasScaleAndAccumulation) {
  constexpr int kRows = 9;
  constexpr int kInputs = 21;
  const std::vector<float> in = RandomFloats(kRows * kInputs);
  std::vector<HostMatrix> weights;
  std::vector<std::vector<float>> biases;
  std::vector<std::vector<float>> before;
  std::vector<Projection> projections;
  for (const int outputs : {150, 3, 67}) {
    weights.push_back(RandomMatrix({kEncodings[weights.size()], outputs, kInputs}));
    biases.push_back(RandomFloats(outputs));
    before.push_back(RandomFloats(kRows * outputs));
    projections.push_back({.weight = Pack(weights.back()),
                           .bias = Upload(biases.back()),
                           .out = UploadRows(before.back(), outputs),
                           .scale = 7.0F / static_cast<float>(outputs),
                           .accumulate = outputs != 3});
  }
  device().Project(UploadRows(in, kInputs), projections);

  for (size_t index = 0; index < projections.size(); ++index) {
    const Projection& projection = projections[index];
    for (int row = 0; row < kRows; ++row) {
      std::vector<Expected> expected =
          MultiplyReference(GetParam()).Project(weights[index], RowOf(in, row, kInputs));
      for (size_t output = 0; output < expected.size(); ++output) {
        auto& [value, tolerance] = expected[output];
        const double added = projection.scale * (value + biases[index][output]);
        value = added + (projection.accumulate ? before[index][row * expected.size() + output] : 0);
        tolerance =
            projection.scale * tolerance + kRounding * (2 * std::abs(added) + std::abs(value));
      }
      ASSERT_TRUE(IsNear(Download(projection.out.slice(row, 1)), expected));
    }
  }
}

TEST_P(DeviceTest, ProjectGatedMatchesTheReference) {
  for (size_t index = 0; index < kWeightEncodings.size(); ++index) {
    const Activation activation = NthActivation(index);
    for (const Shape shape : kShapes) {
      const HostMatrix gate = RandomMatrix(NthEncoding(index), shape.outputs, shape.inputs);
      const HostMatrix up = RandomMatrix(NthEncoding(index + 1), shape.outputs, shape.inputs);
      SCOPED_TRACE(Describe(gate.format) << "; " << Describe(up.format));
      // The larger inputs drive the gate far into both tails.
      const std::vector<float> in = RandomFloats(shape.rows * shape.inputs, index < 2 ? 50 : 0.3F);
      const Rows out = AllocateRows(shape.rows, shape.outputs);
      device().ProjectGated(UploadRows(in, shape.inputs), {Pack(gate), Pack(up), activation}, out);

      const std::vector<float> found = Download(out);
      for (int row = 0; row < shape.rows; ++row) {
        ASSERT_TRUE(IsNear(RowOf(found, row, shape.outputs),
                           MultiplyReference(GetParam())
                               .ProjectGated(gate, up, activation, RowOf(in, row, shape.inputs))));
      }
    }
  }
}

TEST_P(DeviceTest, ProjectionsDoNotDependOnBatchOrThreads) {
  if (!GetParam().batch_invariant) GTEST_SKIP() << "not promised";
  // A GPU may be emulated, and its kernels have a test of their own.
  const Shape shape = device().kind() == "cpu" ? Shape{110, 141, 203} : Shape{20, 19, 40};
  const std::vector<float> values = RandomFloats(shape.rows * shape.inputs, 0.1F);
  for (const Encoding encoding : kWeightEncodings) {
    const HostMatrix gate = RandomMatrix(encoding, shape.outputs, shape.inputs);
    const HostMatrix up = RandomMatrix(encoding, shape.outputs, shape.inputs);
    const auto run = [&](int batch, int threads) {
      Restart(threads);
      const GatedMatrix weight{Pack(gate), Pack(up)};
      const Rows in = UploadRows(values, shape.inputs);
      const Rows out = AllocateRows(2 * shape.rows, shape.outputs);
      for (int row = 0; row < shape.rows; row += batch) {
        const int count = std::min(batch, shape.rows - row);
        const Projection plain{.weight = weight.up, .out = out.slice(row, count)};
        device().Project(in.slice(row, count), {&plain, 1});
        device().ProjectGated(in.slice(row, count), weight, out.slice(shape.rows + row, count));
      }
      return Download(out);
    };
    const std::vector<float> alone = run(1, 1);
    for (const int batch : {1, 2, 3, 4, 5, 6, 7, 8, 11, 49, shape.rows}) {
      EXPECT_TRUE(HasSameBits(run(batch, 2 + batch % 4), alone))
          << EncodingName(encoding) << " in batches of " << batch;
    }
  }
}

TEST_P(DeviceTest, GroupedProjectionsEqualEachExpertOnEachRowAlone) {
  constexpr Shape kShape{20, 75, 45};
  // Skewed, with idle experts at both ends. Those have no weights, like another rank's.
  const std::vector<int32_t> offsets{0, 0, 61, 62, 62, 64, 71, 72, 75, 75};
  const int experts = static_cast<int>(offsets.size()) - 1;
  std::vector<int32_t> source_rows(offsets.back());
  for (int32_t& row : source_rows) row = static_cast<int32_t>(random()() % kShape.rows);
  std::vector<GatedMatrix> firsts(experts);
  std::vector<Matrix> seconds(experts);
  for (int expert = 0; expert < experts; ++expert) {
    if (offsets[expert] == offsets[expert + 1]) continue;
    firsts[expert] = {Pack(RandomMatrix(NthEncoding(expert + 4), kShape.outputs, kShape.inputs)),
                      Pack(RandomMatrix(NthEncoding(expert), kShape.outputs, kShape.inputs)),
                      NthActivation(expert)};
    seconds[expert] = Pack(RandomMatrix(NthEncoding(expert + 2), kShape.inputs, kShape.outputs));
  }
  const ExpertGroups groups{experts, Upload(offsets), Upload(source_rows)};
  const Rows in = UploadRows(RandomFloats(kShape.rows * kShape.inputs), kShape.inputs);
  const int capacity = offsets.back() + 5;
  const Rows hidden = AllocateRows(capacity, kShape.outputs);
  const Rows out = AllocateRows(capacity, kShape.inputs);
  device().ProjectGatedGroups(in, Upload(firsts), groups, hidden);
  device().ProjectGroups(hidden, Upload(seconds), groups, out);

  const Rows hidden_alone = AllocateRows(capacity, kShape.outputs);
  const Rows out_alone = AllocateRows(capacity, kShape.inputs);
  for (int expert = 0; expert < experts; ++expert) {
    for (int slot = offsets[expert]; slot < offsets[expert + 1]; ++slot) {
      const Rows row = hidden_alone.slice(slot, 1);
      device().ProjectGated(in.slice(source_rows[slot], 1), firsts[expert], row);
      const Projection second{.weight = seconds[expert], .out = out_alone.slice(slot, 1)};
      device().Project(row, {&second, 1});
    }
  }
  EXPECT_TRUE(HasSameBits(Download(hidden), Download(hidden_alone)));
  EXPECT_TRUE(HasSameBits(Download(out), Download(out_alone)));
}

}  // namespace
}  // namespace conclave::kernels
