// Making compressed entries, and choosing among them.
#include <algorithm>
#include <functional>

#include "tests/kernels/latent_fixture.h"
#include "tests/kernels/latent_reference.h"

namespace conclave::kernels {
namespace {

using enum Encoding;
using reference::Floats;

// ---- Compression

struct CompressorShape {
  LatentRowFormat format;
  int ratio;
  int groups;  // that take part in an entry: 1 or 2
  int rotary_pairs;

  int token_width() const { return groups * format.width; }
};

// The past keeps only the tokens that some later step needs.
Tables<> RunCompressor(LatentTest& test, Stepper& stepper, const CompressorShape& shape,
                       Compressor compressor, const Tables<>& values, const Tables<>& gates) {
  const auto is_read_later = [&](int sequence, int row) {
    return std::ranges::any_of(stepper.steps(), [&](const Stepper::Step& step) {
      return std::ranges::any_of(step.members, [&](const SequenceRows& member) {
        return stepper.SequenceOf(member) == sequence && row < member.first_position &&
               row / shape.ratio + shape.groups > member.first_position / shape.ratio;
      });
    });
  };
  const int width = shape.token_width();
  compressor.entries = stepper.MakeCache(compressor.entries.format, shape.ratio);
  compressor.past_values = stepper.MakeCache({kFloat32, width}, 1, is_read_later);
  compressor.past_gates = stepper.MakeCache({kFloat32, width}, 1, is_read_later);
  for (const Stepper::Step& step : stepper.steps()) {
    const Rows step_values = stepper.Gather(step, values, width);
    const Rows step_gates = stepper.Gather(step, gates, width);
    test.latent().Compress(step_values, step_gates, step.batch, compressor);
    test.latent().StoreLatents(step_values, step.batch, compressor.past_values);
    test.latent().StoreLatents(step_gates, step.batch, compressor.past_gates);
  }
  return stepper.Read(compressor.entries);
}

void ExpectCompression(LatentTest& test, const CompressorShape& shape,
                       const std::vector<int>& lengths) {
  const LatentRowFormat format = test.Readable(shape.format);
  SCOPED_TRACE(Describe(format) << ", ratio " << shape.ratio);
  const Tables<> values = RandomTables(test, lengths, shape.token_width());
  Tables<> gates = RandomTables(test, lengths, shape.token_width(), 3);
  // These would overflow a plain exponential.
  for (float& gate : gates.back()) gate += 200;
  const std::vector<float> bias = test.RandomFloats(shape.ratio * shape.token_width());
  const std::vector<float> weight = test.RandomFloats(format.width);
  const std::vector<float> frequencies = test.RandomFloats(shape.rotary_pairs);
  const auto make_compressor = [&](auto place) {
    return Compressor{.entries = {.format = format, .tokens_per_row = shape.ratio},
                      .position_bias = place(bias),
                      .norm = {place(weight), 0.01F},
                      .inverse_frequencies = place(frequencies),
                      .rotary_pairs = shape.rotary_pairs};
  };
  const Tables<> entries = ExpectOneAnswer(test, INT32_MAX, [&](const Schedule& schedule) {
    Stepper stepper(test, lengths, schedule);
    return RunCompressor(test, stepper, shape,
                         make_compressor([&](const auto& host) { return test.Upload(host); }),
                         values, gates);
  });

  const Compressor on_host = make_compressor([](const auto& host) { return host.data(); });
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    for (int entry = 0; entry < lengths[sequence] / shape.ratio; ++entry) {
      const std::vector<reference::Expected> exact = reference::CompressEntry(
          values[sequence], gates[sequence], shape.token_width(), on_host, entry);
      ASSERT_TRUE(IsNear(RowOf(entries[sequence], entry, format.width),
                         reference::AllowForRounding(format, exact)))
          << "entry " << entry << " of " << lengths[sequence] << " tokens";
    }
  }
}

TEST_P(LatentTest, CompressMatchesTheReference) {
  ExpectCompression(*this, {{kFloat32, 10}, 4, 2, 3}, {3, 4, 23});
  ExpectCompression(*this, {{kFloat16, 37}, 3, 1, 0}, {17, 6});
  ExpectCompression(*this, {{kBfloat16, 2}, 1, 2, 1}, {5});
  ExpectCompression(*this, {{kFloat32, 6}, 128, 1, 2}, {260});
  ExpectCompression(*this, {{kFloat8, 512, 64}, 4, 2, 32}, {13});
  ExpectCompression(*this, {{kFloat8, 128}, 4, 2, 32}, {9, 12});
}

TEST_P(LatentTest, CompressSkipsEntriesThatAreNotKept) {
  Stepper stepper(*this, {4}, {.page_tokens = 1});
  const Rows tokens = UploadRows(RandomFloats(4 * 8), 8);
  const Compressor compressor{
      .entries = stepper.MakeCache({kBfloat16, 8}, 2, [](int, int) { return false; }),
      .position_bias = tokens.floats(),
      .norm = {tokens.floats()}};
  // The cache has no memory, and the fixture checks the bytes where it would be.
  latent().Compress(tokens, tokens, stepper.steps()[0].batch, compressor);
}

// ---- Selection

struct Search {
  LatentRowFormat format;
  int heads;
  int ratio;
  int count;
  std::vector<int> lengths;
  int last_rows;
  Tables<> queries;
  Tables<> weights;
  Tables<> keys;

  void Draw(const std::function<std::vector<float>(int)>& draw) {
    for (const int length : lengths) {
      queries.push_back(draw(length * heads * format.width));
      weights.push_back(draw(length * heads));
      keys.push_back(draw(length / ratio * format.width));
    }
  }

  Tables<int32_t> Run(LatentTest& test, const Schedule& schedule) const {
    Stepper stepper(test, lengths, schedule);
    const LatentCache cache = stepper.MakeCache(test.Readable(format), ratio);
    stepper.Fill(cache, keys);
    Tables<int32_t> chosen;
    for (const Stepper::Step& step : stepper.steps()) {
      int32_t* out = test.Upload(std::vector<int32_t>(step.rows * count, INT32_MAX));
      test.latent().SelectEntries({stepper.Gather(step, queries, heads * format.width),
                                   stepper.Gather(step, weights, heads), cache, count},
                                  step.batch, out);
      stepper.Collect(step, out, count, chosen);
    }
    return chosen;
  }

  Tables<int32_t> RunEveryWay(LatentTest& test) const {
    return ExpectOneAnswer(test, last_rows,
                           [&](const Schedule& schedule) { return Run(test, schedule); });
  }

  std::vector<int32_t> Expected(size_t sequence) const {
    std::vector<int32_t> chosen;
    for (int end = std::max(0, lengths[sequence] - last_rows) + 1; end <= lengths[sequence];
         ++end) {
      const std::vector<int32_t> best =
          reference::SelectEntries(RowOf(queries[sequence], end - 1, heads * format.width),
                                   RowOf(weights[sequence], end - 1, heads),
                                   Floats(keys[sequence]).first(end / ratio * format.width), count);
      chosen.insert(chosen.end(), best.begin(), best.end());
    }
    return chosen;
  }
};

TEST_P(LatentTest, SelectEntriesKeepsTheBestAndAmongEqualsTheEarliest) {
  for (Search search : {Search{{kFloat32, 1}, 1, 1, 1, {9}, 9},
                        {{kFloat16, 3}, 2, 4, 5, {3, 26, 90}, 9},
                        {{kBfloat16, 21}, 75, 2, 70, {143, 900}, 4},
                        {{kBfloat16, 8}, 3, 1, 512, {3300}, 2},
                        {{kFloat8, 128}, 64, 4, 8, {70}, 3}}) {
    search.Draw([&](int count) { return RandomIntegers(count); });
    const Tables<int32_t> chosen = search.RunEveryWay(*this);
    for (size_t sequence = 0; sequence < chosen.size(); ++sequence) {
      EXPECT_EQ(chosen[sequence], search.Expected(sequence)) << Describe(search.format);
    }
  }
}

// Equal keys must get equal index scores wherever they lie, although their sums are inexact.
TEST_P(LatentTest, SelectEntriesSeesTiesBetweenInexactIndexScores) {
  constexpr int kWidth = 24;
  Search search{{kBfloat16, kWidth}, 11, 1, 150, {420}, 4};
  search.Draw([&](int count) { return RandomFloats(count); });
  std::vector<float>& keys = search.keys[0];
  for (size_t index = kWidth; index < keys.size(); ++index) keys[index] = keys[index - kWidth];
  EXPECT_EQ(search.RunEveryWay(*this)[0], search.Expected(0));
}

TEST_P(LatentTest, SelectEntriesGivesDistinctVisibleRowsForBrokenIndexScores) {
  constexpr int kLength = 40;
  for (const float broken : {kNan, kInfinity}) {
    for (const auto table : {&Search::queries, &Search::weights, &Search::keys}) {
      Search search{{kBfloat16, 4}, 2, 1, 30, {kLength}, 1};
      search.Draw([&](int count) { return RandomIntegers(count); });
      std::vector<float>& values = (search.*table)[0];
      for (size_t index = 7; index < values.size(); index += 8) values[index] = broken;
      const std::vector<int32_t> chosen = search.Run(*this, {.last_rows = 1})[0];
      EXPECT_GE(chosen.front(), 0);
      EXPECT_LT(chosen.back(), kLength);
      EXPECT_TRUE(std::ranges::adjacent_find(chosen, std::greater_equal()) == chosen.end());
    }
  }
}

}  // namespace
}  // namespace conclave::kernels
