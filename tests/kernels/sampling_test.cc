#include <algorithm>
#include <cmath>

#include "kernels/sampling_noise.h"
#include "kernels/sampling_operations.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

// The banned tokens may stop the sequence from position 1,000 on.
LogitEdits EditsOf(DeviceTest& test, const reference::History& history, int vocabulary) {
  std::vector<uint32_t> tallies(vocabulary);
  for (const int32_t token : history.prompt) tallies[token] |= kTallyInPrompt;
  for (const int32_t token : history.banned) tallies[token] |= kTallyStops;
  for (const int32_t token : history.output) tallies[token] += kTallyGenerated;
  std::vector<float> biases(vocabulary);
  for (const auto& [token, bias] : history.biases) biases[token] = bias;
  return {.tallies = test.Upload(tallies),
          .biases = history.biases.empty() ? nullptr : test.Upload(biases),
          .repetition = 1.5F,
          .presence = 0.7F,
          .frequency = 0.4F,
          .first_stop_position = 1000};
}

// Gives every row the same logits and settings, and each its own position.
std::vector<int32_t> DrawMany(DeviceTest& test, const std::vector<float>& logits, SamplingRow row,
                              int count, const std::vector<int32_t>& assumed = {}) {
  std::vector<SamplingRow> rows;
  std::vector<float> repeated;
  for (; std::ssize(rows) < count; ++row.position) {
    rows.push_back(row);
    repeated.insert(repeated.end(), logits.begin(), logits.end());
  }
  const Rows uploaded = test.UploadRows(repeated, static_cast<int>(logits.size()));
  auto* tokens = test.Allocate<int32_t>(count);
  test.device().sampling().Sample(uploaded, test.Upload(rows), test.Upload(assumed), tokens);
  EXPECT_TRUE(HasSameBits(test.Download(uploaded.slice(0, 1)), logits));
  return test.Download(tokens, count);
}

std::vector<int32_t> Distinct(std::vector<int32_t> tokens) {
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

std::vector<TokenScore> ScoreOne(DeviceTest& test, const std::vector<float>& logits, int32_t token,
                                 int top) {
  // As the second of two rows, to check the stride.
  std::vector<float> rows(logits.size());
  rows.insert(rows.end(), logits.begin(), logits.end());
  auto* out = test.Allocate<TokenScore>(size_t{2} * (1 + top));
  test.device().sampling().Score(test.UploadRows(rows, static_cast<int>(logits.size())),
                                 test.Upload<int32_t>({0, token}), top, out);
  return test.Download(out + 1 + top, 1 + top);
}

constexpr SamplingRow kSettings[] = {
    {.seed = 1, .temperature = 1},
    {.seed = 2, .temperature = 0.6F, .top_p = 0.9F},
    {.seed = 3, .temperature = 2, .top_k = 5},
    {.seed = 4, .temperature = 1.3F, .min_p = 0.1F},
    {.seed = 5, .temperature = 3, .min_p = 0.2F, .top_k = 12, .top_p = 0.7F},
    {.seed = 6, .temperature = 50, .top_k = 1'000'000, .top_p = 0.4F},
};

TEST(SamplingNoise, FollowsThePublishedSplitMix64Sequence) {
  EXPECT_EQ(SplitMix64(1234567, 0), 6457827717110365317U);
  EXPECT_EQ(SplitMix64(1234567, 1), 3203168211198807973U);
}

TEST(SamplingNoise, IsFiniteAtTheExtremes) {
  EXPECT_NEAR(GumbelNoise(UniformFromBits(0)), 53 * std::log(2), 1e-12);
  EXPECT_NEAR(GumbelNoise(UniformFromBits(UINT64_MAX)), -std::log(53 * std::log(2)), 1e-12);
}

TEST_P(DeviceTest, SampleDrawsWhatTheReferenceDraws) {
  constexpr int kDraws = 20;
  for (const int vocabulary : {3, 37, 2051}) {
    const std::vector<float> logits = RandomFloats(vocabulary, 2);
    const std::vector<int32_t> order = reference::Ranking(logits);
    reference::History history{.prompt = {order[0], order[0], order.back()},
                               .output = {order[1], order[1]},
                               .banned = {order[2]},
                               .biases = {{order.back(), 5}}};
    const LogitEdits edits = EditsOf(*this, history, vocabulary);
    const std::vector<int32_t> assumed{order[0], order[1], order[3 % vocabulary]};
    history.output.insert(history.output.end(), assumed.begin() + 1, assumed.end());
    for (SamplingRow row : kSettings) {
      row.first_assumed = 1;
      row.assumed_count = 2;
      row.edits = edits;
      const std::vector<double> chances =
          reference::SamplingDistribution(reference::ApplyEdits(logits, history, edits), row);
      for (const int32_t token : DrawMany(*this, logits, row, kDraws, assumed)) {
        ASSERT_EQ(token, reference::Draw(chances, row)) << vocabulary << ", seed " << row.seed;
        ++row.position;
      }
    }
  }
}

TEST_P(DeviceTest, SampleTreatsEachRowOfARealVocabularyOnItsOwn) {
  constexpr int kVocabulary = 151'936;
  std::vector<SamplingRow> rows{{},
                                {.seed = 1, .temperature = 1},
                                {.seed = 2, .temperature = 0.6F, .top_k = 20, .top_p = 0.95F},
                                {.seed = 3, .temperature = 2, .top_p = 0.5F},
                                {.seed = 4, .temperature = 9, .top_k = 3000}};
  const std::vector<float> logits = RandomFloats(static_cast<int>(rows.size()) * kVocabulary, 3);
  std::vector<int32_t> expected;
  for (size_t index = 0; index < rows.size(); ++index) {
    const reference::Floats own = RowOf(logits, index, kVocabulary);
    SamplingRow& row = rows[index];
    reference::History history;
    if (index % 2 == 0) {
      const auto likeliest = static_cast<int32_t>(std::ranges::max_element(own) - own.begin());
      history = {
          .prompt = {kVocabulary - 1}, .banned = {likeliest}, .biases = {{kVocabulary - 1, 14}}};
      row.edits = EditsOf(*this, history, kVocabulary);
    }
    const std::vector<float> edited = reference::ApplyEdits(own, history, row.edits);
    expected.push_back(row.temperature == 0
                           ? reference::Ranking(edited)[0]
                           : reference::Draw(reference::SamplingDistribution(edited, row), row));
  }
  auto* tokens = Allocate<int32_t>(rows.size());
  device().sampling().Sample(UploadRows(logits, kVocabulary), Upload(rows), nullptr, tokens);
  EXPECT_EQ(Download(tokens, rows.size()), expected);
}

TEST_P(DeviceTest, SampleFiltersAndDrawsAmongTheAllowedTokens) {
  for (const int vocabulary : {3, 37, 4500}) {
    const std::vector<float> logits = RandomFloats(vocabulary, 2);
    const int32_t likeliest = reference::Ranking(logits)[0];
    std::vector<uint32_t> mask(vocabulary / 32 + 1);
    std::vector<float> masked(vocabulary, -kInfinity);
    for (int token = 0; token < vocabulary; ++token) {
      if (token == likeliest || (token > 2 && SplitMix64(7, token) % 3 != 0)) continue;
      mask[token / 32] |= 1U << token % 32;
      masked[token] = logits[token];
    }
    // No bias brings a token back.
    const reference::History history{.output = {(likeliest + 1) % 3}, .biases = {{likeliest, 100}}};
    const LogitEdits edits = EditsOf(*this, history, vocabulary);
    const uint32_t* allowed = Upload(mask);
    EXPECT_EQ(DrawMany(*this, logits, {.allowed = allowed}, 1)[0], reference::Ranking(masked)[0]);
    for (SamplingRow row : kSettings) {
      const bool is_edited = row.seed % 2 == 0;
      if (is_edited) row.edits = edits;
      row.allowed = allowed;
      const std::vector<double> chances = reference::SamplingDistribution(
          is_edited ? reference::ApplyEdits(masked, history, edits) : masked, row);
      for (const int32_t token : DrawMany(*this, logits, row, 5)) {
        ASSERT_EQ(token, reference::Draw(chances, row)) << vocabulary << ", seed " << row.seed;
        ++row.position;
      }
    }
  }
}

TEST_P(DeviceTest, AMaskHidesNoBrokenLogitAndMayLeaveNoToken) {
  const SamplingRow only_the_first{.allowed = Upload<uint32_t>({1})};
  EXPECT_EQ(DrawMany(*this, {1, 2}, only_the_first, 1)[0], 0);
  EXPECT_EQ(DrawMany(*this, {1, kNan}, only_the_first, 1)[0], kNoToken);
  EXPECT_EQ(DrawMany(*this, {1, kInfinity}, only_the_first, 1)[0], kNoToken);
  EXPECT_EQ(DrawMany(*this, {1, 2}, {.allowed = Upload<uint32_t>({0})}, 1)[0], kNoToken);
}

// Five logits that are neighbouring floats, or the two zeros, lie far apart among many lesser ones.
TEST_P(DeviceTest, FiltersCutAtTheExactLogit) {
  const float step = std::numeric_limits<float>::epsilon();
  for (const auto& leaders : {std::array{1 + 2 * step, 1 + step, 1 + step, 1.0F, 1.0F},
                              {1e-9F, -0.0F, 0.0F, -1e-30F, -1e-9F}}) {
    std::vector<float> logits(700, -30);
    constexpr std::array kPlaces{699, 3, 300, 4, 500};
    for (size_t rank = 0; rank < kPlaces.size(); ++rank) logits[kPlaces[rank]] = leaders[rank];
    EXPECT_EQ(Distinct(DrawMany(*this, logits, {.temperature = 1, .top_k = 2}, 40)),
              (std::vector{3, 300, 699}));
  }
}

TEST_P(DeviceTest, SampledFrequenciesFollowTheExactDistribution) {
  // The emulated GPU is too slow for more.
  const int draws = device().kind() == "cuda" ? 1000 : 20'000;
  const std::vector<float> logits = RandomFloats(21, 1.5F);
  for (const SamplingRow& row : kSettings) {
    const std::vector<double> chances = reference::SamplingDistribution(logits, row);
    std::vector<int> counts(logits.size());
    for (const int32_t token : DrawMany(*this, logits, row, draws)) ++counts.at(token);
    for (size_t token = 0; token < counts.size(); ++token) {
      const double mean = draws * chances[token];
      EXPECT_NEAR(counts[token], mean, 4.5 * std::sqrt(mean * (1 - chances[token])))
          << "token " << token << ", seed " << row.seed;
    }
  }
}

TEST_P(DeviceTest, NeighbouringSeedsAndPositionsDrawIndependently) {
  constexpr int kDraws = 4000;
  const std::vector<float> coin{0, 0};
  const std::vector<int32_t> first = DrawMany(*this, coin, {.seed = 7, .temperature = 1}, kDraws);
  for (const auto& [seed, position] : {std::pair{8U, 0}, {7U, 1}, {6U, 1}, {8U, 1}}) {
    const std::vector<int32_t> second =
        DrawMany(*this, coin, {.seed = seed, .position = position, .temperature = 1}, kDraws);
    int agreements = 0;
    for (int draw = 0; draw < kDraws; ++draw) agreements += first[draw] == second[draw] ? 1 : 0;
    EXPECT_NEAR(agreements, kDraws / 2.0, 4.5 * std::sqrt(kDraws / 4.0));
  }
}

TEST_P(DeviceTest, FiltersKeepTiesAndGreedyTakesTheFirst) {
  const std::vector<float> logits{1, 2, -kInfinity, 3, 2, 0, 1, 1, 1, 3, 2};
  const auto kept = [&](SamplingRow row) { return Distinct(DrawMany(*this, logits, row, 500)); };
  EXPECT_EQ(kept({}), (std::vector{3}));
  EXPECT_EQ(kept({.temperature = 1, .top_k = 1}), (std::vector{3, 9}));
  EXPECT_EQ(kept({.temperature = 1, .top_k = 3}), (std::vector{1, 3, 4, 9, 10}));
  EXPECT_EQ(kept({.temperature = 1, .top_p = 1e-9F}), (std::vector{3, 9}));
  EXPECT_EQ(kept({.temperature = 1, .top_p = 0.6F}), (std::vector{1, 3, 4, 9, 10}));
  EXPECT_EQ(kept({.temperature = 1, .min_p = 1}), (std::vector{3, 9}));
}

TEST_P(DeviceTest, ExtremeTemperaturesDoNotOverflow) {
  const std::vector<float> logits{-3e38F, 999, 1000, -kInfinity};
  for (const float temperature : {1e-3F, 1e-38F, std::numeric_limits<float>::denorm_min()}) {
    EXPECT_EQ(Distinct(DrawMany(*this, logits, {.temperature = temperature, .top_p = 0.99F}, 50)),
              (std::vector{2}));
  }
  EXPECT_EQ(Distinct(DrawMany(*this, logits, {.temperature = 3e38F}, 200)), (std::vector{0, 1, 2}));
}

TEST_P(DeviceTest, AStopIsBannedOnlyBeforeItsPositionAndWithoutAMask) {
  SamplingRow row{.position = 999, .edits = EditsOf(*this, {.banned = {1}}, 2)};
  EXPECT_EQ(DrawMany(*this, {1, 2}, row, 2), (std::vector{0, 1}));
  row.allowed = Upload<uint32_t>({3});
  EXPECT_EQ(DrawMany(*this, {1, 2}, row, 1)[0], 1);
}

TEST_P(DeviceTest, AnAssumedTokenCountsOnceForEachTimeThoughItHasNoTally) {
  std::vector<float> logits(100);
  logits[40] = 3;
  logits[70] = 0.7F;
  SamplingRow row{.assumed_count = 1, .edits = EditsOf(*this, {}, 100)};
  EXPECT_EQ(DrawMany(*this, logits, row, 1, {40, 40})[0], 40) << "3 / 1.5 - 0.7 - 0.4";
  row.assumed_count = 2;
  EXPECT_EQ(DrawMany(*this, logits, row, 1, {40, 40})[0], 70) << "3 / 1.5 - 0.7 - 0.8";
}

TEST_P(DeviceTest, BrokenOrWhollyBannedLogitsGiveNoToken) {
  for (const float temperature : {0.0F, 1.0F}) {
    const LogitEdits bans = EditsOf(*this, {.banned = {0, 1}}, 2);
    EXPECT_EQ(DrawMany(*this, {1, 2}, {.temperature = temperature, .edits = bans}, 1)[0], kNoToken);
    for (const float broken : {kNan, kInfinity}) {
      for (const int place : {0, 17, 34}) {
        std::vector<float> logits = RandomFloats(35);
        logits[place] = broken;
        EXPECT_EQ(DrawMany(*this, logits, {.temperature = temperature}, 1)[0], kNoToken);
        EXPECT_EQ(ScoreOne(*this, logits, 1, 3)[0].token, kNoToken);
      }
    }
  }
  EXPECT_EQ(ScoreOne(*this, {1, 2}, kNoToken, 1)[0].token, kNoToken);
}

TEST_P(DeviceTest, ScoreMatchesTheReference) {
  for (const auto& [vocabulary, top] :
       {std::pair{2, 0}, {9, 9}, {300, 1}, {1500, 1100}, {20'011, 20}, {151'936, 5}}) {
    // Coarse values tie often.
    std::vector<float> logits = RandomFloats(vocabulary, 6);
    for (float& logit : logits) logit = 100 + std::round(logit) / 2;
    logits[0] = -kInfinity;
    const std::vector<int32_t> order = reference::Ranking(logits);
    const std::vector<double> logprobs = reference::LogSoftmax(logits);
    const std::vector<TokenScore> scores = ScoreOne(*this, logits, vocabulary / 2, top);

    for (int index = 0; index <= top; ++index) {
      const int32_t token = index == 0 ? vocabulary / 2 : order[index - 1];
      EXPECT_EQ(scores[index].token, token);
      EXPECT_EQ(scores[index].rank, std::ranges::find(order, token) - order.begin() + 1);
      // A sum of n terms typically strays by sqrt(n) roundings.
      const double roundings = std::sqrt(vocabulary) + 4 + std::abs(logprobs[token]);
      EXPECT_TRUE(IsNear({&scores[index].logprob, 1},
                         {{logprobs[token], roundings * reference::kRounding}}));
    }
  }
}

}  // namespace
}  // namespace conclave::kernels
