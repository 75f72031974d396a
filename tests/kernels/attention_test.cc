#include <algorithm>
#include <cmath>

#include "base/narrow_float.h"
#include "tests/decoded_matrix.h"
#include "tests/kernels/attender.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

testing::Message DescribeLayer(const Layer& layer) {
  return testing::Message() << layer.heads << " heads over " << layer.kv_heads << " of size "
                            << layer.head_size << ", window " << layer.window << ", "
                            << EncodingName(layer.encoding);
}

// Leaves one head's key or value as an FP8 cache holds it.
void RoundToFloat8(std::span<float> head) {
  float largest = 0;
  for (const float channel : head) largest = std::max(largest, std::fabs(channel));
  if (largest == 0) return;
  // The scale is rounded up to 8 significant bits.
  int exponent = 0;
  const float fraction = std::frexp(largest / 448, &exponent);
  const float scale = std::ldexp(std::ceil(fraction * 256), exponent - 8);
  for (float& channel : head) channel = reference::E4M3(FloatToFloat8(channel / scale)) * scale;
}

void RoundAsCached(const Layer& layer, Encoding operands, std::span<float> heads) {
  const bool scaled = layer.encoding == Encoding::kFloat8;
  for (size_t first = 0; scaled && first < heads.size(); first += layer.head_size) {
    RoundToFloat8(heads.subspan(first, layer.head_size));
  }
  for (float& value : heads) value = reference::RoundTo(scaled ? operands : layer.encoding, value);
}

// `output` holds the sequence's last rows.
void ExpectReferenceOutput(const Device& device, const Layer& layer, Sequence sequence,
                           const std::vector<float>& output) {
  Encoding operands = layer.encoding == Encoding::kFloat8 ? Encoding::kBfloat16 : layer.encoding;
  if (device.kind() != "cuda") operands = Encoding::kFloat32;
  RoundAsCached(layer, operands, sequence.keys);
  RoundAsCached(layer, operands, sequence.values);
  const int queries = sequence.length * layer.heads;
  const int first = queries - static_cast<int>(output.size()) / layer.head_size;
  ASSERT_LT(first, queries);
  // The reference is slow, so it takes a spread of the queries, the last among them.
  for (int query = queries - 1; query >= first; query -= 13) {
    const int position = query / layer.heads;
    const int kv_head = query % layer.heads / (layer.heads / layer.kv_heads);
    std::vector<reference::Floats> keys;
    std::vector<reference::Floats> values;
    for (int seen = 0; seen <= position; ++seen) {
      if (layer.window > 0 && seen <= position - layer.window) continue;
      keys.push_back(RowOf(sequence.keys, seen * layer.kv_heads + kv_head, layer.head_size));
      values.push_back(RowOf(sequence.values, seen * layer.kv_heads + kv_head, layer.head_size));
    }
    ASSERT_TRUE(IsNear(RowOf(output, query - first, layer.head_size),
                       reference::Attend(RowOf(sequence.queries, query, layer.head_size), keys,
                                         values, layer.score_scale, operands)))
        << "position " << position << ", head " << query % layer.heads;
  }
}

// Each sequence's last rows must match the reference, and have the same bits under every schedule.
void ExpectOneRightAnswer(DeviceTest& test, const Layer& layer, const std::vector<int>& lengths,
                          int last_rows, std::vector<Schedule> schedules) {
  Attender attender(test, layer);
  SCOPED_TRACE(DescribeLayer(attender.layer()));
  std::vector<Sequence> sequences;
  for (const int length : lengths) sequences.push_back(attender.RandomSequence(length));
  const auto at_once = attender.Run(sequences, {.last_rows = last_rows});
  for (size_t index = 0; index < sequences.size(); ++index) {
    ExpectReferenceOutput(test.device(), attender.layer(), sequences[index], at_once[index]);
  }
  // The company changes too.
  std::ranges::reverse(sequences);
  for (Schedule& schedule : schedules) {
    schedule.last_rows = last_rows;
    const auto outputs = attender.Run(sequences, schedule);
    for (size_t index = 0; index < sequences.size(); ++index) {
      EXPECT_TRUE(HasSameBits(outputs[sequences.size() - 1 - index], at_once[index]))
          << "length " << lengths[index] << ", chunks " << testing::PrintToString(schedule.chunks);
    }
  }
}

constexpr Layer kOddLayers[] = {
    {.heads = 4, .kv_heads = 2, .head_size = 64, .encoding = Encoding::kBfloat16},
    {.heads = 2, .kv_heads = 2, .head_size = 2, .encoding = Encoding::kFloat16},
    {.heads = 7, .kv_heads = 1, .head_size = 18},
    {.heads = 3, .kv_heads = 1, .head_size = 90, .window = 37, .encoding = Encoding::kFloat16},
    {.heads = 1, .kv_heads = 1, .head_size = 16, .window = 3, .encoding = Encoding::kBfloat16},
    {.heads = 2, .kv_heads = 1, .head_size = 6, .window = 1},
    {.heads = 2, .kv_heads = 2, .head_size = 10, .window = 140},
    {.heads = 4, .kv_heads = 2, .head_size = 24, .encoding = Encoding::kFloat8},
    {.heads = 1, .kv_heads = 1, .head_size = 70, .window = 37, .encoding = Encoding::kFloat8},
    // Scores in the thousands.
    {.heads = 2, .kv_heads = 1, .head_size = 8, .score_scale = 300},
};

TEST_P(DeviceTest, AttentionMatchesTheReferenceWhateverTheChunksPagesAndPadding) {
  for (const Layer& layer : kOddLayers) {
    ExpectOneRightAnswer(*this, layer, {33, 281, 1}, INT32_MAX,
                         {{.chunks = {1, 1, 150, 2, 7, 90}, .page_tokens = 48, .padding = 3}});
  }
}

TEST_P(DeviceTest, DecodeAgreesWithPrefillWhateverTheBatchOrThreads) {
  for (const Layer& layer : kOddLayers) {
    Attender attender(*this, layer);
    SCOPED_TRACE(DescribeLayer(attender.layer()));
    // The last rows straddle position 256, where every device starts a new span of keys.
    constexpr int kLastRows = 6;
    const std::vector sequences{attender.RandomSequence(21), attender.RandomSequence(259)};
    Restart(1);
    const auto decoded = attender.Run({sequences[1]}, {.chunks = {1}, .last_rows = kLastRows});
    for (const auto& [chunk, page_tokens] : {std::pair{1, 32}, {4, 256}, {70, 16}}) {
      Restart(2 + chunk % 3);
      const std::vector<float> output =
          attender.Run(sequences, {.chunks = {chunk},
                                   .page_tokens = page_tokens,
                                   .last_rows = std::max(chunk, kLastRows)})[1];
      EXPECT_TRUE(HasSameBits(std::span(output).last(decoded[0].size()), decoded[0]))
          << "chunks of " << chunk << ", pages of " << page_tokens;
    }
  }
}

TEST_P(DeviceTest, AttentionHasOneAnswerAtRealModelsShapes) {
  constexpr Encoding kBfloat16 = Encoding::kBfloat16;
  constexpr Layer kRealLayers[] = {
      // Qwen3-30B-A3B, Granite 3.1 1B-A400M and SmolLM2-135M.
      {.heads = 32, .kv_heads = 4, .head_size = 128, .encoding = kBfloat16, .score_scale = 0.088F},
      {.heads = 16, .kv_heads = 8, .head_size = 64, .encoding = kBfloat16},
      {.heads = 9, .kv_heads = 3, .head_size = 64},
      // The largest head, a padded one, and more heads in a group than a tensor core has rows.
      {.heads = 4, .kv_heads = 1, .head_size = 256, .encoding = kBfloat16, .score_scale = 0.0625F},
      {.heads = 4, .kv_heads = 1, .head_size = 136, .window = 300},
      {.heads = 20, .kv_heads = 1, .head_size = 80, .encoding = kBfloat16},
      {.heads = 8, .kv_heads = 1, .head_size = 128, .encoding = Encoding::kFloat8},
      {.heads = 2, .kv_heads = 1, .head_size = 256, .window = 300, .encoding = Encoding::kFloat8},
  };
  for (const Layer& layer : kRealLayers) {
    ExpectOneRightAnswer(*this, layer, {530, 5}, 20, {{.chunks = {18, 1, 1}, .page_tokens = 64}});
  }
}

TEST_P(DeviceTest, AttentionHasOneAnswerOverLongContexts) {
  for (const int window : {0, 513}) {
    // With the window, the rows of one step differ in the first span of 256 that they see.
    ExpectOneRightAnswer(*this, {.heads = 4, .kv_heads = 1, .head_size = 32, .window = window},
                         {4380, 1050}, 66, {{.chunks = {1, 62, 1, 2}, .padding = 1}});
  }
}

TEST_P(DeviceTest, AnFp8CacheHasOneAnswerAt32000Tokens) {
  const Layer layer{
      .heads = 4, .kv_heads = 1, .head_size = 8, .encoding = Encoding::kFloat8, .score_scale = 8};
  ExpectOneRightAnswer(*this, layer, {32'000}, 5, {{.chunks = {1, 4}, .page_tokens = 256}});
}

// Through a window of one position, attention returns each value as the cache kept it.
TEST_P(DeviceTest, AnFp8CacheKeepsValuesOfAnyMagnitude) {
  const Layer layer{
      .heads = 2, .kv_heads = 2, .head_size = 8, .window = 1, .encoding = Encoding::kFloat8};
  const std::vector<float> magnitudes = {2000, 0, 1e-20F, 1, 1e30F, 1e-3F, 70'000};
  Attender attender(*this, layer);
  Sequence sequence = attender.RandomSequence(21);
  std::vector<reference::Expected> expected;
  for (size_t index = 0; index < sequence.values.size(); ++index) {
    const float magnitude = magnitudes[index / layer.head_size % magnitudes.size()];
    const float value = sequence.values[index] *= magnitude;
    // E4M3 has 4 significant bits, and is subnormal below 2^-14 of the largest code.
    expected.push_back({value, 0x1.1p-4 * std::fabs(value) + 0x1p-16 * magnitude});
  }
  EXPECT_TRUE(IsNear(attender.Run({sequence}, {})[0], expected));
}

TEST_P(DeviceTest, AttentionHasOneAnswerForManySequences) {
  std::vector<int> lengths(70);
  for (int index = 0; index < std::ssize(lengths); ++index) {
    lengths[index] = index % 9 == 0 ? 250 + 4 * index : 1 + index % 20;
  }
  ExpectOneRightAnswer(*this, {.heads = 8, .kv_heads = 1, .head_size = 16}, lengths, 3,
                       {{.chunks = {1, 2}, .padding = 30}});
}

// With equal scores and values of 0 or 1 nothing is rounded, so a single position that is wrongly
// seen or missed shows, however narrow the device's arithmetic.
TEST_P(DeviceTest, EachRowSeesExactlyItsWindow) {
  for (const int window : {0, 1, 32, 257}) {
    const Layer layer{
        .heads = 1, .kv_heads = 1, .head_size = 8, .window = window, .score_scale = 0};
    Attender attender(*this, layer);
    Sequence sequence = attender.RandomSequence(600);
    for (float& value : sequence.values) value = value > 0 ? 1 : 0;
    std::vector<reference::Expected> expected;
    for (int index = 0; index < std::ssize(sequence.values); ++index) {
      const int position = index / layer.head_size;
      const int seen = window == 0 ? position + 1 : std::min(position + 1, window);
      double sum = 0;
      for (int age = 0; age < seen; ++age) sum += sequence.values[index - age * layer.head_size];
      expected.push_back({sum / seen, 2 * reference::kRounding});
    }
    EXPECT_TRUE(IsNear(attender.Run({sequence}, {.chunks = {250, 1, 12}})[0], expected))
        << "window " << window;
  }
}

TEST_P(DeviceTest, NanReachesOnlyTheRowsThatSeeIt) {
  constexpr int kBroken = 15;
  for (const Encoding encoding :
       {Encoding::kFloat32, Encoding::kBfloat16, Encoding::kFloat16, Encoding::kFloat8}) {
    const Layer layer{
        .heads = 1, .kv_heads = 1, .head_size = 8, .window = 10, .encoding = encoding};
    Attender attender(*this, layer);
    for (const auto& [part, broken] : {std::pair{&Sequence::keys, kNan},
                                       {&Sequence::values, kNan},
                                       {&Sequence::values, -kInfinity}}) {
      Sequence sequence = attender.RandomSequence(40);
      const size_t channel = std::isnan(broken) ? 0 : 5;
      (sequence.*part)[size_t{kBroken} * layer.head_size + channel] = broken;
      const std::vector<float> output = attender.Run({sequence}, {})[0];
      for (int position = 0; position < sequence.length; ++position) {
        EXPECT_EQ(!std::isfinite(RowOf(output, position, layer.head_size)[channel]),
                  position >= kBroken && position < kBroken + layer.window)
            << "position " << position;
      }
    }
  }
}

}  // namespace
}  // namespace conclave::kernels
