// The multiplies that cuBLASLt and CUTLASS do on Hopper, with the kernels around them.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "kernels/cuda/multiply/multiply.h"
#include "tests/kernels/cuda_multiply_fixture.h"

namespace conclave::kernels {
namespace {

class LibraryMultiplyTest : public CudaMultiplyFixture {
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
    CudaMultiplyFixture::SetUp();
    if (IsSkipped()) return;
    if (device().description().find("sm_90") == std::string_view::npos) {
      GTEST_SKIP() << "it needs a Hopper card";
    }
  }

  void TearDown() override {
    CudaMultiplyFixture::TearDown();
    unsetenv("CONCLAVE_CUDA_HOST_CAPABILITY");
  }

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

  // Of one expert, which stands for many. The library must take it.
  std::vector<float> ProjectAsExpert(const HostMatrix& weight, const std::vector<float>& values) {
    const Rows in = UploadRows(values, weight.format.columns);
    const Rows out = AllocateRows(in.count, weight.format.rows);
    const ExpertGroups groups{.experts = 1,
                              .offsets = Upload<int32_t>({0, in.count}),
                              .held = {ExpertFormatOf(weight.format), 1},
                              .absent_assignments = 1000};
    const uint64_t jobs_before = gpu().library_jobs();
    device().ProjectGroups(in, Upload(std::vector{Pack(weight)}), groups, out);
    EXPECT_EQ(gpu().library_jobs(), jobs_before + 1);
    return Download(out);
  }
};

DeviceFactory WithLibraries() {
  DeviceFactory factory = DevicesUnderTest().back();
  factory.make = [](int /*threads*/) {
    return MakeCudaDevice({.libraries = {Library::kFloat8Dense, Library::kBfloat16Experts,
                                         Library::kFloat8Experts, Library::kMxfp4Experts,
                                         Library::kFourBitExperts}})
        .value();
  };
  return factory;
}

INSTANTIATE_TEST_SUITE_P(, LibraryMultiplyTest, testing::Values(WithLibraries()),
                         testing::PrintToStringParamName());

TEST_P(LibraryMultiplyTest, DenseLayersRoundAllButTheirLastRowsToFloat8) {
  constexpr int kRows = 131;
  for (const Grouping group : {Grouping{kBlock, kBlock, ScaleType::kFloat16},
                               {1 << 20, 1 << 20},
                               {kBlock, 2 * kBlock, ScaleType::kFloat8}}) {
    const HostMatrix weight = BlockMatrix(group);
    SCOPED_TRACE(Describe(weight.format));
    const Activations in = RandomActivations(kRows);
    const std::vector<float> out = Project(weight, in.given);
    for (const int row : {0, 1, 42, 127}) {
      EXPECT_TRUE(
          IsNear(RowOf(out, row, kOutputs), Expect(weight, RowOf(in.rounded, row, kInputs))))
          << "row " << row;
    }
    const std::vector<float> last_rows(in.given.end() - 3 * ptrdiff_t{kInputs}, in.given.end());
    EXPECT_TRUE(HasSameBits(std::span(out).last(size_t{3} * kOutputs), Project(weight, last_rows)));
  }
}

TEST_P(LibraryMultiplyTest, AReplayedStepOfExpertsFollowsTheCountsOnTheDevice) {
  constexpr int kSlots = 70;
  const HostMatrix weights[] = {BlockMatrix(), BlockMatrix({kBlock, kBlock, ScaleType::kBfloat16})};
  const Matrix packed[] = {Pack(weights[0]), Pack(weights[1])};
  const std::vector<GatedMatrix> firsts{
      {packed[0], packed[1], Activation::kSilu}, {}, {packed[1], packed[0], Activation::kGeluTanh}};
  std::vector<int32_t> source_rows(kSlots);
  std::iota(source_rows.rbegin(), source_rows.rend(), 0);
  const ExpertGroups groups{
      3, Allocate<int32_t>(4), Upload(source_rows), nullptr, {ExpertFormat::kBlockFloat8, 2}, 200};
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

TEST_P(LibraryMultiplyTest, TheRowsOfTheWholeGroupDecideWhetherExpertsHaveMany) {
  constexpr int kSlots = 20;
  const HostMatrix weight = BlockMatrix();
  const Matrix* table = Upload<Matrix>({Pack(weight), {}});
  const Activations in = RandomActivations(kSlots);
  ExpertGroups groups{.experts = 2,
                      .offsets = Upload<int32_t>({0, kSlots, kSlots}),
                      .held = {ExpertFormat::kBlockFloat8, 1}};
  const auto rounds_to_float8 = [&] {
    const Rows out = AllocateRows(kSlots, kOutputs);
    device().ProjectGroups(UploadRows(in.given, kInputs), table, groups, out);
    return IsNear(RowOf(Download(out), 0, kOutputs), Expect(weight, RowOf(in.rounded, 0, kInputs)));
  };
  EXPECT_FALSE(rounds_to_float8());
  groups.absent_assignments = 2 * cuda::kTiledRows;
  EXPECT_TRUE(rounds_to_float8());
}

TEST_P(LibraryMultiplyTest, ZerosStayZerosAndWhatIsNotFiniteSpoilsOnlyItsRow) {
  std::vector<float> in = RandomFloats(144 * kInputs);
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

TEST_P(LibraryMultiplyTest, TheLibrariesRoundOutputsOfEitherTypeOnce) {
  ExpectOneRoundingOfEachMultiply(144, BlockMatrix(), BlockMatrix());
  constexpr MatrixFormat kFormat{Encoding::kBfloat16, 128, 256};
  const GatedMatrix weight{Pack(RandomMatrix(kFormat)), Pack(RandomMatrix(kFormat))};
  ExpectOneRounding(130, kFormat.columns, kFormat.rows, [&](Rows in, Rows out) {
    device().Project(in, std::array{Projection{weight.up, nullptr, out, 0.3F, true}});
  });
  ExpectOneRounding(130, kFormat.columns, kFormat.rows,
                    [&](Rows in, Rows out) { device().ProjectGated(in, weight, out); });
}

TEST_P(LibraryMultiplyTest, OtherFormatsStayWithTheOwnKernels) {
  constexpr int kRows = 130;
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

TEST_P(LibraryMultiplyTest, Mxfp4LosesNoBitAsFloat8) {
  // A row that is zero but for one column reads out that column's weights.
  std::vector<float> identity(size_t{kInputs} * kInputs);
  for (int row = 0; row < kInputs; ++row) identity[row * kInputs + row] = 448;
  HostMatrix weight = Float4Matrix(kOutputs, kInputs, ScaleType::kExponent);
  const int groups = weight.format.column_groups();
  for (int index = 0; index < std::ssize(weight.scales); ++index) {
    // Blocks lie far apart, and each has groups over the whole range that is promised.
    const int block = index / groups / kBlock + index % groups / 4;
    weight.scales[index] = std::byte(70 + 15 * block + random()() % 15);
  }
  const std::vector<float> out = ProjectAsExpert(weight, identity);
  for (int output = 0; output < kOutputs; ++output) {
    const std::vector<float> expected = reference::DecodeRow(weight, output);
    for (int input = 0; input < kInputs; ++input) {
      ASSERT_EQ(out[input * kOutputs + output], 448 * expected[input]) << output << ", " << input;
    }
  }
}

TEST_P(LibraryMultiplyTest, Mxfp4RoundsActivationsToFloat8) {
  const HostMatrix weight = Float4Matrix(kOutputs, kInputs, ScaleType::kExponent);
  const Activations in = RandomActivations(3);
  EXPECT_TRUE(IsNear(RowOf(ProjectAsExpert(weight, in.given), 2, kOutputs),
                     Expect(weight, RowOf(in.rounded, 2, kInputs))));
}

TEST_P(LibraryMultiplyTest, OtherExpertsAreMultipliedInBfloat16) {
  const auto of = [&](Encoding encoding, Grouping group) {
    return RandomMatrix({encoding, kOutputs, kInputs, group});
  };
  const std::vector<float> in = Narrowed(RandomFloats(3 * kInputs));
  for (const HostMatrix& weight :
       {of(Encoding::kBfloat16, {}), of(Encoding::kInt4, {1, 32, ScaleType::kFloat16, true}),
        of(Encoding::kInt4, {1, 1 << 20}), of(Encoding::kInt4, {40, 8, ScaleType::kBfloat16, true}),
        of(Encoding::kTable4, {1, 64}), Float4Matrix(kOutputs, kInputs, ScaleType::kFloat8)}) {
    const std::vector<float> out = ProjectAsExpert(weight, in);
    for (const int row : {0, 2}) {
      EXPECT_TRUE(IsNear(RowOf(out, row, kOutputs),
                         reference::Project(weight, RowOf(in, row, kInputs), Encoding::kBfloat16)))
          << Describe(weight.format);
    }
  }
}

TEST(HeldExpertsTest, HaveAFormatOnlyIfEveryMatrixHasIt) {
  constexpr MatrixFormat kInt4{Encoding::kInt4, 16, 128, {1, 32}};
  const auto after_int4 = [&](const MatrixFormat& down) {
    HeldExperts held;
    held.Add(kInt4, kInt4, kInt4);
    held.Add(kInt4, kInt4, down);
    held.Add(kInt4, kInt4, kInt4);
    EXPECT_EQ(held.count, 3);
    return held.format;
  };
  EXPECT_EQ(after_int4({Encoding::kTable4, 128, 256, {1, 64}}), ExpertFormat::kFourBit);
  for (const MatrixFormat other :
       {MatrixFormat{Encoding::kBfloat16, 16, 128},
        {Encoding::kInt8, 16, 128, {1, 32}},
        {Encoding::kInt4, 16, 192, {1, 32}},
        {Encoding::kInt4, 24, 128, {1, 32}},
        {Encoding::kInt4, 16, 128, {1, 32, ScaleType::kFloat16, true, /*is_permuted=*/true}}}) {
    EXPECT_EQ(after_int4(other), ExpertFormat::kOther) << Describe(other);
  }
}

}  // namespace
}  // namespace conclave::kernels
