// Storing latent rows, and attending to them.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/latent_fixture.h"
#include "tests/kernels/latent_reference.h"

namespace conclave::kernels {
namespace {

using enum Encoding;
using reference::Floats;

// ---- Storing

Tables<> StoreAndRead(LatentTest& test, LatentRowFormat format, const std::vector<float>& rows) {
  Stepper stepper(test, {static_cast<int>(rows.size()) / format.width}, {.page_tokens = 3});
  const LatentCache cache = stepper.MakeCache(format, 1);
  stepper.Fill(cache, {rows});
  return stepper.Read(cache);
}

TEST_P(LatentTest, RowsAreRoundedToTheirFormat) {
  for (const LatentRowFormat wanted : {LatentRowFormat{kFloat32, 19},
                                       {kBfloat16, 70},
                                       {kFloat16, 1},
                                       {kFloat8, 576, 64},
                                       {kFloat8, 512, 64},
                                       {kFloat8, 128},
                                       {kFloat8, 137, 6},
                                       {kFloat8, 4, 4}}) {
    const LatentRowFormat format = Readable(wanted);
    const std::vector<float> rows = RandomFloats(7 * format.width);
    EXPECT_EQ(StoreAndRead(*this, format, rows)[0], reference::RoundLatents(format, rows))
        << Describe(format);
  }
}

TEST_P(LatentTest, Float8RowsNeitherSaturateNorVanish) {
  constexpr LatentRowFormat kFormat{kFloat8, 264, 8};
  // Under a scale of 1 these are ties, subnormals and the largest code. Then 449 needs a scale
  // of 2.
  std::vector<float> rows{448, 17, 19, -21, 0x1p-10F, 0x3p-10F, 0x1p-9F, 432};
  rows.resize(kFormat.width);
  rows[kLatentScaleChannels] = 449;
  for (const float deviation : {0.0F, 1e-20F, 1e-3F, 3e4F, 1e20F}) {
    std::vector<float> row = RandomFloats(kFormat.width);
    for (float& value : row) value *= deviation;
    row[3] *= 1000;
    rows.insert(rows.end(), row.begin(), row.end());
  }
  const std::vector<float> found = StoreAndRead(*this, kFormat, rows)[0];
  EXPECT_EQ(std::vector(found.begin(), found.begin() + 8),
            (std::vector<float>{448, 16, 20, -20, 0, 0x1p-8F, 0x1p-9F, 448}));
  EXPECT_EQ(found, reference::RoundLatents(kFormat, rows));
}

TEST_P(LatentTest, ABrokenRowIsNotHiddenByItsCache) {
  for (const Encoding encoding : {kBfloat16, kFloat16, kFloat8}) {
    for (const float broken : {kNan, kInfinity}) {
      EXPECT_FALSE(std::isfinite(StoreAndRead(*this, {encoding, 4}, {1, broken, 2, 3})[0][1]))
          << EncodingName(encoding) << ", " << broken;
    }
  }
}

// ---- Attention

struct LatentLayer {
  int heads;
  LatentRowFormat format;
  int value_width;
  int window = 0;
  int ratio = 0;     // of the compressed rows, if there are any
  int selected = 0;  // if not 0, at most so many of them are seen
  bool has_sinks = false;
  float score_scale = 0.3F;
};

// Sequences with random operands for a layer.
class LatentAttender {
 public:
  LatentAttender(LatentTest& test, LatentLayer layer, const std::vector<int>& lengths,
                 int last_rows)
      : test_(test), layer_(layer), lengths_(lengths), last_rows_(last_rows) {
    layer_.format = test.Readable(layer.format);
    const int width = layer.format.width;
    recent = RandomTables(test, lengths, width);
    for (const int length : lengths) {
      // Only the last rows attend. Tensor cores may take the query in either 16-bit encoding.
      std::vector<float> last = test.RandomFloats(std::min(length, last_rows) * query_width());
      for (float& value : last) value = reference::RoundTo(operands(), value);
      queries.emplace_back(length * query_width());
      std::ranges::copy(last, queries.back().end() - std::ssize(last));
      compressed_.push_back(test.RandomFloats(layer.ratio > 0 ? length / layer.ratio * width : 0));
      selected_.push_back(RandomSelections(length));
    }
    if (layer.has_sinks) sinks_ = test.RandomFloats(layer.heads, 4);
  }

  Tables<> Run(const Schedule& schedule) {
    Stepper stepper(test_, lengths_, schedule);
    LatentAttention attention = MakeOperands(stepper);
    const auto store = [&](const Stepper::Step& step) {
      test_.latent().StoreLatents(stepper.Gather(step, recent, layer_.format.width), step.batch,
                                  attention.recent);
    };
    store(stepper.prefixes());
    Tables<> outputs;
    for (const Stepper::Step& step : stepper.steps()) {
      store(step);
      if (layer_.selected > 0) {
        attention.selected = stepper.Gather(step, selected_, layer_.selected, kNoEntry);
      }
      const Rows out = test_.AllocateRows(step.rows, layer_.heads * layer_.value_width);
      test_.latent().AttendToLatents(stepper.Gather(step, queries, query_width()), step.batch,
                                     attention, out);
      EXPECT_TRUE(std::ranges::all_of(stepper.Collect(step, out.floats(), out.width, outputs),
                                      [](float value) { return std::isfinite(value); }));
    }
    return outputs;
  }

  // The reference is slow, so it takes every `stride`th of the queries, the last among them.
  void ExpectReferenceOutput(size_t sequence, const std::vector<float>& output, int stride) const {
    const std::vector<float> rows = reference::RoundLatents(layer_.format, recent[sequence]);
    const std::vector<float> entries =
        reference::RoundLatents(layer_.format, compressed_[sequence]);
    const int width = layer_.format.width;
    const int first = FirstAttending(sequence) * layer_.heads;
    for (int query = lengths_[sequence] * layer_.heads - 1; query >= first; query -= stride) {
      const int position = query / layer_.heads;
      const int head = query % layer_.heads;
      std::vector<Floats> keys;
      for (int row = 0; row <= position; ++row) {
        if (IsInWindow(row, position)) keys.push_back(RowOf(rows, row, width));
      }
      for (const int32_t entry : EntriesSeen(sequence, position)) {
        if (entry != kNoEntry) keys.push_back(RowOf(entries, entry, width));
      }
      std::vector<reference::Expected> expected =
          reference::Attend(RowOf(queries[sequence], query, width), keys, keys, layer_.score_scale,
                            operands(), sinks_.empty() ? -kInfinity : sinks_[head]);
      expected.resize(layer_.value_width);
      ASSERT_TRUE(IsNear(RowOf(output, query - first, layer_.value_width), expected))
          << "position " << position << ", head " << head;
    }
  }

  Tables<> queries;
  Tables<> recent;

 private:
  int query_width() const { return layer_.heads * layer_.format.width; }
  int FirstAttending(size_t sequence) const { return std::max(0, lengths_[sequence] - last_rows_); }
  bool IsInWindow(int row, int position) const {
    return layer_.window == 0 || row > position - layer_.window;
  }
  Encoding operands() const {
    if (!LatentTest::GetParam().uses_tensor_cores) return kFloat32;
    return layer_.format.encoding == kFloat16 ? kFloat16 : kBfloat16;
  }

  std::vector<int32_t> VisibleEntries(int position) const {
    std::vector<int32_t> entries(layer_.ratio > 0 ? (position + 1) / layer_.ratio : 0);
    std::iota(entries.begin(), entries.end(), 0);
    return entries;
  }

  std::vector<int32_t> RandomSelections(int length) {
    std::vector<int32_t> table(length * layer_.selected, kNoEntry);
    for (int position = std::max(0, length - last_rows_); position < length; ++position) {
      std::ranges::sample(VisibleEntries(position), table.begin() + position * layer_.selected,
                          layer_.selected, test_.random());
    }
    return table;
  }

  std::vector<int32_t> EntriesSeen(size_t sequence, int position) const {
    if (layer_.selected == 0) return VisibleEntries(position);
    const auto first = selected_[sequence].begin() + position * layer_.selected;
    return {first, first + layer_.selected};
  }

  LatentAttention MakeOperands(Stepper& stepper) {
    const auto is_read = [&](int sequence, int row) {
      return IsInWindow(row, FirstAttending(sequence));
    };
    LatentAttention attention{.recent = stepper.MakeCache(layer_.format, 1, is_read),
                              .window = layer_.window,
                              .selected_per_row = layer_.selected,
                              .sinks = sinks_.empty() ? nullptr : test_.Upload(sinks_),
                              .score_scale = layer_.score_scale,
                              .value_width = layer_.value_width};
    if (layer_.ratio > 0) {
      attention.compressed = stepper.MakeCache(layer_.format, layer_.ratio);
      stepper.Fill(attention.compressed, compressed_);
    }
    return attention;
  }

  LatentTest& test_;
  LatentLayer layer_;
  std::vector<int> lengths_;
  int last_rows_;
  Tables<> compressed_;
  Tables<int32_t> selected_;
  std::vector<float> sinks_;
};

void ExpectAttention(LatentTest& test, const LatentLayer& layer, const std::vector<int>& lengths,
                     int last_rows) {
  SCOPED_TRACE(Describe(layer.format) << ", " << layer.heads << " heads, window " << layer.window
                                      << ", ratio " << layer.ratio);
  LatentAttender attender(test, layer, lengths, last_rows);
  const Tables<> outputs = ExpectOneAnswer(
      test, last_rows, [&](const Schedule& schedule) { return attender.Run(schedule); });
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    attender.ExpectReferenceOutput(sequence, outputs[sequence], layer.heads < 8 ? 1 : 13);
  }
}

TEST_P(LatentTest, AttentionTakesAwkwardSizes) {
  for (const LatentLayer& layer : std::initializer_list<LatentLayer>{
           {1, {kFloat32, 1}, 1},
           {3, {kBfloat16, 22}, 16},
           {17, {kFloat16, 40}, 33, 5},
           {5, {kFloat8, 150, 6}, 144},
           {2, {kFloat32, 18}, 18, 1, 4, 0, true},
           {4, {kFloat8, 24, 8}, 24, 7, 3, 0, true},
           {3, {kBfloat16, 32}, 32, 6, 4, 5, true},
           // Scores in the thousands.
           {.heads = 2, .format = {kFloat32, 8}, .value_width = 8, .score_scale = 300}}) {
    ExpectAttention(*this, layer, {6, 1, 215}, 6);
  }
}

TEST_P(LatentTest, AttentionTakesTheReleasedWidths) {
  const int length = IsEmulated() ? 40 : 300;
  ExpectAttention(*this, {128, {kBfloat16, 576}, 512, 0, 0, 0, false, 0.1F}, {length}, 2);
  ExpectAttention(*this, {16, {kFloat8, 576, 64}, 512, 0, 0, 0, false, 0.1F}, {length}, 2);
  ExpectAttention(*this, {64, {kFloat8, 512, 64}, 512, 128, 4, 8, true, 0.1F}, {length}, 2);
}

TEST_P(LatentTest, AttentionMergesTheSplitsOfALongSequence) {
  ExpectAttention(*this, {2, {kBfloat16, 16}, 16}, {3200, 577}, 3);
  ExpectAttention(*this, {2, {kFloat16, 16}, 16, 128, 2, 0, true}, {1500}, 3);
  ExpectAttention(*this, {2, {kFloat8, 16, 8}, 16, 128, 2, 512, true}, {1500}, 3);
}

TEST_P(LatentTest, AttentionTakesALongPrompt) {
  ExpectAttention(*this, {40, {kBfloat16, 120}, 120, 9, 50}, {330}, IsEmulated() ? 66 : 330);
}

TEST_P(LatentTest, Float8AttentionHoldsAt32000Tokens) {
  constexpr int kLength = 32'000;
  constexpr int kWidth = 40;
  constexpr LatentLayer kLayer{2, {kFloat8, kWidth, 8}, 32, 0, 0, 0, false, 0.1F};
  LatentAttender attender(*this, kLayer, {kLength}, 1);
  // The first head averages every row around 3, which a narrow accumulator would stop short of. The
  // second finds one early row, far beyond FP8's own range, by a channel that the first ignores.
  std::vector<float>& rows = attender.recent[0];
  for (float& value : rows) value += 3;
  rows[5 * kWidth + kWidth - 1] = 400;
  rows[5 * kWidth] = 1000;
  const std::span query = std::span(attender.queries[0]).last(2 * kWidth);
  query[0] = query[kWidth] = query[kWidth - 1] = 0;
  query.back() = 1;
  const std::vector<float> output = attender.Run({.page_tokens = 256, .last_rows = 1})[0];
  attender.ExpectReferenceOutput(0, output, 1);

  std::vector<Floats> exact;
  for (int row = 0; row < kLength; ++row) exact.push_back(RowOf(rows, row, kWidth));
  for (const auto& [head, error] : {std::pair{0, 0.002}, {1, 0x1p-4}}) {
    std::vector<reference::Expected> expected = reference::Attend(
        query.subspan(head * kWidth, kWidth), exact, exact, kLayer.score_scale, kFloat32);
    expected.resize(kLayer.value_width);
    for (auto& [value, tolerance] : expected) tolerance = error * std::fabs(value);
    EXPECT_TRUE(IsNear(RowOf(output, head, kLayer.value_width), expected)) << "head " << head;
  }
}

}  // namespace
}  // namespace conclave::kernels
