#include <algorithm>
#include <tuple>

#include "kernels/sampling_operations.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

using Integers = std::vector<int32_t>;

TEST_P(DeviceTest, WordsAreZeroedAndPatched) {
  constexpr int kWords = 700;
  std::vector<uint32_t> expected(kWords, 9);
  uint32_t* words = Upload(expected);
  device().sampling().ZeroWords(words, kWords - 1);
  std::fill_n(expected.begin(), kWords - 1, 0);
  for (const PatchRule rule : {PatchRule::kSet, PatchRule::kAdd, PatchRule::kOr}) {
    std::vector<WordPatch> patches;
    for (int turn = 0; turn < 600; ++turn) {
      const int32_t index = turn * turn % kWords;
      const auto value = static_cast<uint32_t>(rule == PatchRule::kSet ? index + 1 : turn);
      patches.push_back({index, value});
      uint32_t& word = expected[index];
      word = rule == PatchRule::kSet   ? value
             : rule == PatchRule::kAdd ? word + value
                                       : word | value;
    }
    device().sampling().PatchWords(Upload(patches), static_cast<int>(patches.size()), rule, words);
    EXPECT_EQ(Download(words, kWords), expected);
  }
  device().sampling().ZeroWords(nullptr, 0);
  device().sampling().PatchWords(nullptr, 0, PatchRule::kSet, nullptr);
}

// Three sequences: a chunk that does not catch up, one that resumes two positions further than was
// planned, and a prompt's end with a grammar, whose draw fails and whose chain outruns it.
TEST_P(DeviceTest, PassesFollowFromThePlanAndFromWhatWasDrawn) {
  constexpr int kVocabulary = 40;
  constexpr int kPadded = 8;
  const std::vector<PlannedSequence> planned{
      {.slot = 2, .row_count = 2, .first_position = 5, .next_token = 13},
      {.slot = 1,
       .first_row = 2,
       .row_count = 3,
       .first_position = 20,
       .draw_count = 3,
       .chain = 0,
       .last_position = 99,
       .resumes = true,
       .is_edited = true,
       .is_biased = true},
      {.first_row = 5,
       .row_count = 2,
       .first_draw = 3,
       .draw_count = 1,
       .first_mask = 1,
       .chain = 1,
       .last_position = 2}};
  const Slots slots{
      .tokens = Upload<int32_t>({0, 0, 0, 0, 0, 0, 21, 22, 23, 0, 0, 0, 0, 0, 0, 0, 0, 0}),
      .places = Upload<SlotPlace>({{}, {22, 0}, {}}),
      .tallies = Upload(std::vector<uint32_t>(size_t{3} * kVocabulary)),
      .biases = Allocate<float>(size_t{3} * kVocabulary),
      .masks = Allocate<uint32_t>(4),
      .vocabulary = kVocabulary,
      .table_blocks = 10};
  // RoPE's positions need not be the places in the cache.
  const PlannedStep step{Upload(planned),
                         Upload<int32_t>({11, 12, -1, -1, -1, 31, 32}),
                         Upload<int32_t>({5, 6, 120, 121, 122, 30, 40}),
                         3,
                         7,
                         4,
                         2,
                         slots};
  PassInputs inputs{Allocate<int32_t>(kPadded),
                    Allocate<int32_t>(kPadded),
                    Allocate<int32_t>(kPadded),
                    Allocate<int32_t>(1),
                    Allocate<SequenceRows>(kPadded),
                    Allocate<int32_t>(kPadded),
                    Allocate<SamplingRow>(kPadded),
                    kPadded,
                    4,
                    5};

  SamplingOperations& operations = device().sampling();
  const auto sequences = [&] {
    std::vector<Integers> all;
    for (const auto& [row, count, position, table] :
         Download(inputs.sequences, inputs.sequence_count)) {
      all.push_back({row, count, position, table});
    }
    return all;
  };
  // Each draw's row, its position, and its assumed tokens.
  const auto draws = [&](const int32_t* assumed) {
    std::vector<Integers> all;
    const Integers rows = Download(inputs.drawn_rows, inputs.draws);
    for (const SamplingRow& draw : Download(inputs.sampling, inputs.draws)) {
      Integers own = Download(assumed + draw.first_assumed, draw.assumed_count);
      own.insert(own.begin(), {rows[all.size()], draw.position});
      all.push_back(own);
    }
    return all;
  };
  using Lists = std::vector<Integers>;

  operations.BeginPass(step, kModelPass, nullptr, inputs);
  EXPECT_EQ(Download(inputs.tokens, kPadded), Integers({11, 12, 21, 22, 23, 31, 32, 0}));
  EXPECT_EQ(Download(inputs.positions, kPadded), Integers({5, 6, 122, 123, 124, 30, 40, 0}));
  EXPECT_EQ(Download(inputs.live_rows, 1), Integers{7});
  EXPECT_EQ(sequences(), Lists({{0, 2, 5, 20}, {2, 3, 22, 10}, {5, 2, 0, 0}, {7, 0, 0, 0}}));
  EXPECT_EQ(draws(inputs.tokens), Lists({{2, 23}, {3, 24, 22}, {4, 25, 22, 23}, {6, 2}, {0, 0}}));
  const std::vector<SamplingRow> settings = Download(inputs.sampling, 4);
  const auto pointers = [](const SamplingRow& row) {
    return std::tuple<const void*, const void*, const void*>(row.edits.tallies, row.edits.biases,
                                                             row.allowed);
  };
  EXPECT_EQ(pointers(settings[2]),
            pointers({.edits = {slots.tallies + kVocabulary, slots.biases + kVocabulary}}));
  EXPECT_EQ(pointers(settings[3]), pointers({.allowed = slots.masks + 2}));

  const int32_t* drawn = Upload<int32_t>({22, 7, 8, kNoToken});
  operations.EndPass(step, kModelPass, drawn, inputs);
  std::vector<uint32_t> tallies(size_t{3} * kVocabulary);
  tallies[kVocabulary + 22] = tallies[kVocabulary + 7] = kTallyGenerated;
  inputs.draws = 2;
  operations.BeginPass(step, kFirstDraftPass, drawn, inputs);
  EXPECT_EQ(Download(inputs.tokens, kPadded), Integers({12, 13, 22, 7, 8, 32, 0, 0}));
  EXPECT_EQ(Download(inputs.state_rows, kPadded), Integers({0, 1, 2, 3, 4, 5, 6, 0}));
  EXPECT_EQ(draws(slots.tokens), Lists({{3, 25}, {6, 3}}));
  EXPECT_EQ(Download(inputs.sampling, 2)[1].allowed, nullptr);
  operations.EndPass(step, kFirstDraftPass, Upload<int32_t>({14, 15}), inputs);

  inputs.rows = inputs.sequence_count = 3;
  operations.BeginPass(step, 2, nullptr, inputs);
  EXPECT_EQ(Download(inputs.tokens, 3), Integers({14, 15, 0}));
  EXPECT_EQ(Download(inputs.positions, 3), Integers({124, 41, 0}));
  EXPECT_EQ(Download(inputs.state_rows, 3), Integers({3, 6, 0}));
  EXPECT_EQ(Download(inputs.live_rows, 1), Integers{2});
  EXPECT_EQ(sequences(), Lists({{0, 1, 24, 10}, {1, 1, 2, 0}, {2, 0, 0, 0}}));
  operations.EndPass(step, 2, Upload<int32_t>({16, kNoToken}), inputs);

  operations.BeginPass(step, 3, nullptr, inputs);
  EXPECT_EQ(Download(inputs.state_rows, 3), Integers({0, 1, 0}));
  EXPECT_EQ(sequences(), Lists({{0, 1, 25, 10}, {1, 1, 2, 0}, {2, 0, 0, 0}}));
  EXPECT_EQ(draws(slots.tokens), Lists({{0, 27, 14, 16}, {1, 5, 15, 0}}));
  EXPECT_EQ(Download(slots.tokens, 9), Integers({0, 15, 0, 0, 0, 0, 7, 14, 16}));
  EXPECT_EQ(Download(slots.tallies, tallies.size()), tallies);
}

}  // namespace
}  // namespace conclave::kernels
