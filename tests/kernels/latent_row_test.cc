// What DeepSeek's layers add to the operations that need no cache.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/hyper_connection_row.h"
#include "tests/kernels/latent_fixture.h"
#include "tests/kernels/latent_reference.h"

namespace conclave::kernels {
namespace {

using reference::Expected;

// The fixture checks that nothing is written.
TEST_P(LatentTest, EveryOperationAcceptsZeroRows) {
  const Rows none = AllocateRows(0, 8);
  const LatentCache cache{.pages = Allocate(0), .format = {Encoding::kBfloat16, 8}, .page_rows = 1};
  latent().CopyRuns({none.data}, {0, 2, 8}, {none.data});
  latent().ProjectHeads(none, {nullptr, 2, 4, 4}, none);
  latent().RotateAndStoreLatents({none, {.head_size = 8}, none, {.head_size = 8}, {}, none}, {},
                                 cache);
  latent().NormAndRotateTail(none, {.head_size = 8}, none);
  latent().StoreLatents(none, {}, cache);
  latent().AttendToLatents(none, {}, {.recent = cache, .value_width = 8}, none);
  latent().Compress(none, none, {}, {.entries = cache});
  latent().SelectEntries({none, {none.data, 0, 1}, cache, 2}, {}, Allocate<int32_t>(0));
  latent().ReadStreams(none, {.streams = 1}, {none.data, 0, 2}, none);
  latent().WriteStreams(none, {none.data, 0, 2}, none);
}

TEST_P(LatentTest, CopyRunsTransposesAndRepeats) {
  float* from = Upload<float>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
  const Rows transposed = UploadRows(std::vector<float>(12), 12);
  latent().CopyRuns({from + 1, 6, 3}, {2, 2, 2}, {transposed.data, 3, 6});
  EXPECT_EQ(Download(transposed), (std::vector<float>{2, 3, 0, 8, 9, 0, 5, 6, 0, 11, 12, 0}));

  constexpr int kWidth = 1031;
  const std::vector<float> rows = RandomFloats(5 * kWidth);
  const Rows repeated = AllocateRows(5 * 4, kWidth);
  latent().CopyRuns({Upload(rows), kWidth, 0}, {5, 4, kWidth}, {repeated.data, 4 * kWidth, kWidth});
  const std::vector<float> found = Download(repeated);
  for (int run = 0; run < repeated.count; ++run) {
    EXPECT_TRUE(HasSameBits(RowOf(found, run, kWidth), RowOf(rows, run / 4, kWidth)));
  }
}

// The inputs and the scaled weights are exact in bfloat16.
TEST_P(LatentTest, ProjectHeadsMatchesTheReference) {
  constexpr int kHeads = 3;
  constexpr int kOutputs = 20;
  constexpr int kSpare = 8;  // channels of each head that are neither read nor written
  for (const Encoding encoding : {Encoding::kBfloat16, Encoding::kFloat8}) {
    // So many rows make the CPU stage two heads at a time.
    const int many_rows = device().kind() == "cpu" ? 7000 : 70;
    for (const auto& [rows, inputs] : {std::pair{1, 13}, {5, 32}, {many_rows, 32}}) {
      std::vector<HostMatrix> weights;
      std::vector<Matrix> table;
      for (int head = 0; head < kHeads; ++head) {
        table.push_back(Pack(weights.emplace_back(
            RandomMatrix(FormatOf(encoding, kOutputs, inputs, {1, 32, ScaleType::kExponent})))));
      }
      const std::vector<float> in = RandomIntegers(rows * kHeads * (inputs + kSpare));
      const int out_width = kHeads * (kOutputs + kSpare);
      const Rows out = UploadRows(std::vector<float>(rows * out_width, 7), out_width);
      latent().ProjectHeads(UploadRows(in, kHeads * (inputs + kSpare)),
                            {Upload(table), kHeads, inputs, kOutputs}, out);

      const std::vector<float> found = Download(out);
      for (int head = rows * kHeads - 1; head >= 0; head -= 1 + rows / 100 * kHeads) {
        std::vector<Expected> expected =
            reference::Project(weights[head % kHeads],
                               RowOf(in, head, inputs + kSpare).first(inputs), Encoding::kFloat32);
        expected.resize(kOutputs + kSpare, {7});
        ASSERT_TRUE(IsNear(RowOf(found, head, kOutputs + kSpare), expected)) << rows << " rows";
      }
    }
  }
}

void ExpectTailRotation(LatentTest& test, TailRotation rotation, int rotated, bool has_weight) {
  constexpr int kRows = 3;
  constexpr int kHeads = 2;
  const int size = rotation.head_size;
  const std::vector<float> in = test.RandomFloats(kRows * kHeads * size, 0.1F);
  const std::vector<float> weight = test.RandomFloats(rotation.normed_channels);
  const std::vector<float> factors = test.RandomFloats(kRows * rotated);
  const Rows heads = test.UploadRows(in, kHeads * size);
  rotation.norm = {has_weight ? test.Upload(weight) : nullptr, 1e-3F};
  test.latent().NormAndRotateTail(heads, rotation, {test.Upload(factors), kRows, rotated});

  const std::vector<float> out = test.Download(heads);
  rotation.norm.weight = has_weight ? weight.data() : nullptr;
  for (int head = 0; head < kRows * kHeads; ++head) {
    ASSERT_TRUE(IsNear(RowOf(out, head, size),
                       reference::NormAndRotateTail(RowOf(in, head, size), rotation,
                                                    RowOf(factors, head / kHeads, rotated))))
        << size << " channels, " << rotation.normed_channels << " of them normed";
  }
}

TEST_P(LatentTest, NormAndRotateTailMatchesTheReference) {
  for (const auto& [size, normed, rotated] : {std::array{2, 2, 2},
                                              {576, 512, 64},
                                              {512, 512, 64},
                                              {192, 0, 64},
                                              {45, 39, 22},
                                              {7, 7, 0}}) {
    for (const RotaryPairing pairing : {RotaryPairing::kInterleaved, RotaryPairing::kHalves}) {
      ExpectTailRotation(*this, {size, normed, {}, pairing, false}, rotated, true);
      ExpectTailRotation(*this, {size, normed, {}, pairing, true}, rotated, false);
    }
  }
}

// ---- Hyper-connections

void ExpectStreamReading(LatentTest& test, int n, int width, int iterations, float epsilon) {
  SCOPED_TRACE(testing::Message() << n << " streams of " << width);
  constexpr int kRows = 6;
  const int outputs = n + ReturnsWidth(n);
  const int size = n * width;
  // Small enough for the norm's epsilon to matter. The first row is like padding.
  std::vector<float> values = test.RandomFloats(kRows * size, 0.1F);
  std::fill_n(values.begin(), size, 0.0F);
  const std::vector<float> projection =
      test.RandomFloats(outputs * size, 1 / std::sqrt(static_cast<float>(size)));
  std::vector<float> bases = test.RandomFloats(outputs);
  // This would overflow a plain exponential.
  for (float& base : std::span(bases).last(n)) base += 100;
  const std::vector<float> scales{0.7F, -1.1F, 1.6F};
  const HyperConnection on_host{projection.data(), bases.data(), scales.data(), n,
                                iterations,        epsilon,      0.005F};
  HyperConnection connection = on_host;
  connection.projection = test.Upload(projection);
  connection.bases = test.Upload(bases);
  connection.scales = test.Upload(scales);
  HyperConnection head = connection;
  head.projection = test.Upload(std::vector(projection.begin(), projection.begin() + n * size));

  const Rows streams = test.UploadRows(values, size);
  const Rows returns = test.AllocateRows(kRows + 1, ReturnsWidth(n));
  const Rows out = test.AllocateRows(kRows + 1, width);
  const Rows head_out = test.AllocateRows(kRows, width);
  test.latent().ReadStreams(streams, connection, returns.slice(0, kRows), out.slice(0, kRows));
  test.latent().ReadStreams(streams, head, {}, head_out);
  for (int row = 0; row < kRows; ++row) {
    const reference::StreamReading expected =
        reference::ReadStreams(RowOf(values, row, size), on_host);
    ASSERT_TRUE(IsNear(test.Download(returns.slice(row, 1)), expected.returns));
    ASSERT_TRUE(IsNear(test.Download(out.slice(row, 1)), expected.out));
    ASSERT_TRUE(IsNear(test.Download(head_out.slice(row, 1)), expected.out));
  }

  if (!LatentTest::GetParam().batch_invariant) return;
  test.latent().ReadStreams(streams.slice(2, 1), connection, returns.slice(kRows, 1),
                            out.slice(kRows, 1));
  for (const Rows rows : {returns, out}) {
    EXPECT_TRUE(HasSameBits(test.Download(rows.slice(kRows, 1)), test.Download(rows.slice(2, 1))));
  }
}

TEST_P(LatentTest, ReadStreamsMatchesTheReference) {
  // Few turns and a large epsilon show the order of the steps.
  ExpectStreamReading(*this, 1, 1, 1, 0.05F);
  ExpectStreamReading(*this, 3, 5, 1, 0.05F);
  ExpectStreamReading(*this, 2, 67, 2, 0.05F);
  ExpectStreamReading(*this, kMaxStreams, 9, 3, 0.01F);
  ExpectStreamReading(*this, 4, 32, 20, 1e-6F);
  ExpectStreamReading(*this, 4, 531, 20, 1e-6F);
}

TEST_P(LatentTest, WriteStreamsMatchesTheReference) {
  constexpr int kRows = 5;
  for (const auto& [n, width] : {std::pair{1, 1}, {3, 67}, {4, 1024}, {kMaxStreams, 9}}) {
    const std::vector<float> in = RandomFloats(kRows * width);
    const std::vector<float> returns = RandomFloats(kRows * ReturnsWidth(n));
    const std::vector<float> before = RandomFloats(kRows * n * width);
    const Rows streams = UploadRows(before, n * width);
    latent().WriteStreams(UploadRows(in, width), UploadRows(returns, ReturnsWidth(n)), streams);
    for (int row = 0; row < kRows; ++row) {
      ASSERT_TRUE(IsNear(
          Download(streams.slice(row, 1)),
          reference::WriteStreams(RowOf(in, row, width), RowOf(returns, row, ReturnsWidth(n)),
                                  RowOf(before, row, streams.width))));
    }
  }
}

// ---- Experts

// The products are exact, and have a deviation of about 10.
TEST_P(LatentTest, ALimitCapsTheGateAndBoundsTheOtherHalf) {
  constexpr int kInputs = 24;
  constexpr int kOutputs = 128;
  const MatrixFormat format{Encoding::kBfloat16, kOutputs, kInputs};
  const HostMatrix gate = reference::Encode(format, RandomIntegers(kOutputs * kInputs));
  const HostMatrix up = reference::Encode(format, RandomIntegers(kOutputs * kInputs));
  const auto expect_row = [&](Rows out, int row, reference::Floats in, double limit) {
    std::vector<Expected> gates = reference::Project(gate, in, Encoding::kFloat32);
    std::vector<Expected> ups = reference::Project(up, in, Encoding::kFloat32);
    for (Expected& product : gates) product = {std::min(product.value, limit)};
    for (Expected& product : ups) product = {std::clamp(product.value, -limit, limit)};
    EXPECT_TRUE(IsNear(Download(out.slice(row, 1)), reference::Gate(Activation::kSilu, gates, ups)))
        << "row " << row << " of " << out.count << ", limit " << limit;
  };
  const std::vector<GatedMatrix> table{{.gate = Pack(gate), .up = Pack(up), .limit = 2.5F},
                                       {.gate = Pack(gate), .up = Pack(up), .limit = 10}};
  for (const int rows : {2, 20, 70}) {
    const std::vector<float> values = RandomIntegers(rows * kInputs);
    const Rows in = UploadRows(values, kInputs);
    const Rows dense = AllocateRows(rows, kOutputs);
    device().ProjectGated(in, table[0], dense);
    std::vector<int32_t> source_rows(rows);
    std::iota(source_rows.begin(), source_rows.end(), 0);
    const Rows grouped = AllocateRows(rows, kOutputs);
    device().ProjectGatedGroups(in, Upload(table),
                                {2, Upload<int32_t>({0, 1, rows}), Upload(source_rows)}, grouped);
    for (const int row : {0, rows - 1}) {
      expect_row(dense, row, RowOf(values, row, kInputs), table[0].limit);
      expect_row(grouped, row, RowOf(values, row, kInputs), table[row > 0 ? 1 : 0].limit);
    }
  }
}

TEST_P(LatentTest, RouteScoresByTheRootOfSoftplus) {
  constexpr int kExperts = 40;
  constexpr int kPerRow = 6;
  const std::vector<float> bias = RandomFloats(kExperts, 0.3F);
  for (const RoutingRule rule : {RoutingRule{ExpertScore::kRootOfSoftplus, true, 1.5F},
                                 RoutingRule{ExpertScore::kRootOfSoftplus, false, 1, 4, 2}}) {
    // Far into both tails, where the plain formula overflows or rounds to zero.
    for (const float offset : {0.0F, 150.0F, -30.0F}) {
      std::vector<float> logits = RandomFloats(kExperts, 3);
      for (float& logit : logits) logit += offset;
      const Routing out{Allocate<int32_t>(kPerRow), Allocate<float>(kPerRow), kPerRow};
      device().Route(UploadRows(logits, kExperts), rule, Upload(bias), out);
      const reference::Choice expected = reference::Route(logits, rule, bias, kPerRow);
      EXPECT_EQ(Download(out.experts, kPerRow), expected.experts);
      EXPECT_TRUE(IsNear(Download(out.weights, kPerRow), expected.weights));
    }
  }
}

TEST_P(LatentTest, RouteTakesItsExpertsFromATable) {
  constexpr int kExperts = 5;
  constexpr RoutingRule kRule{ExpertScore::kRootOfSoftplus, true, 1.5F};
  const std::vector<float> logits = RandomFloats(3 * kExperts, 3);
  // The last row is padding, and its token is not in the table.
  const Routing out{.experts = Allocate<int32_t>(9),
                    .weights = Allocate<float>(9),
                    .per_row = 3,
                    .live_rows = Upload<int32_t>({2}),
                    .table = Upload<int32_t>({4, 1, 4, 0, 0, 0, 3, 0, 2}),
                    .tokens = Upload<int32_t>({2, 0, INT32_MAX})};
  device().Route(UploadRows(logits, kExperts), kRule, nullptr, out);
  const std::vector<int32_t> experts{3, 0, 2, 4, 1, 4, kElsewhere, kElsewhere, kElsewhere};
  EXPECT_EQ(Download(out.experts, 9), experts);

  const auto score = [&](int index) {
    return reference::OwnScore(kRule.score, logits[index / 3 * kExperts + experts[index]]);
  };
  std::vector<Expected> weights(9);
  for (int index = 0; index < 6; ++index) {
    const int first = index / 3 * 3;
    const double weight =
        kRule.scale * score(index) / (score(first) + score(first + 1) + score(first + 2));
    weights[index] = {weight, reference::Roundings(16) * weight};
  }
  EXPECT_TRUE(IsNear(Download(out.weights, 9), weights));
}

}  // namespace
}  // namespace conclave::kernels
