#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

constexpr float kScoreTolerance = 0x1p-12F;
constexpr int kVocabulary = 5003;

Rows RandomVocabularyRows(Probe& probe, int count) {
  return {probe.Upload(probe.FineValues(static_cast<size_t>(count) * kVocabulary, 8)), count,
          kVocabulary};
}

void RunSample(Probe& probe) {
  const uint32_t* allowed = probe.Upload(std::vector<uint32_t>(kVocabulary / 32 + 1, 0x10010204));
  std::vector<uint32_t> tallies(kVocabulary);
  for (uint32_t& tally : tallies) tally = probe.RandomBelow(3 * kTallyGenerated);
  const LogitEdits edits{
      probe.Upload(tallies), probe.Upload(probe.FineValues(kVocabulary)), 2, 1, 1, 1};
  const std::vector<SamplingRow> rows{{},
                                      {.allowed = allowed},
                                      {.assumed_count = 2, .edits = edits},
                                      {.seed = 1, .position = 7, .temperature = 1},
                                      {.seed = 2, .temperature = 2, .top_k = 5},
                                      {.seed = 3, .temperature = 1, .min_p = 0.2F, .top_p = 0.3F}};
  const Rows logits = RandomVocabularyRows(probe, static_cast<int>(rows.size()));
  const int32_t* assumed = probe.Upload<int32_t>({3, kVocabulary - 1});
  int32_t* tokens = probe.Upload(std::vector<int32_t>(rows.size(), -2));
  probe.Run(&SamplingOperations::Sample, logits, probe.Upload(rows), assumed, tokens);
  probe.Observe(tokens, rows.size());
}

void RunScore(Probe& probe) {
  constexpr int kTop = 3;
  const std::vector<TokenScore> blank(2 * (1 + kTop));
  TokenScore* scores = probe.Upload(blank);
  const Rows logits = RandomVocabularyRows(probe, 2);
  probe.Run(&SamplingOperations::Score, logits, probe.Upload<int32_t>({0, kVocabulary - 1}), kTop,
            scores);
  probe.Observe(scores, blank.size());
}

void RunWordOperations(Probe& probe) {
  constexpr int kWords = 300;
  int32_t* words = probe.Upload(std::vector<int32_t>(kWords, 1));
  probe.Run(&SamplingOperations::ZeroWords, words, kWords - 2);
  for (int32_t index = 0;
       const PatchRule rule : {PatchRule::kSet, PatchRule::kOr, PatchRule::kAdd}) {
    const WordPatch* patches =
        probe.Upload<WordPatch>({{kWords - 1, 6}, {kWords - 1, 6}, {index++, 3}});
    probe.Run(&SamplingOperations::PatchWords, patches, 3, rule, words);
  }
  probe.Observe(words, kWords);
}

// A prompt's chunk, and a sequence that resumes with two drafts and keeps the first.
void RunPasses(Probe& probe) {
  constexpr int kChunk = 40;
  constexpr int kRows = 48;
  constexpr int kTokens = 9;
  const auto integers = [&](int count) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = probe.RandomBelow(kTokens);
    return probe.Upload(values);
  };
  const PlannedStep step{
      .sequences = probe.Upload<PlannedSequence>({{.slot = 1, .row_count = kChunk, .next_token = 8},
                                                  {.first_row = kChunk,
                                                   .row_count = 3,
                                                   .first_position = 20,
                                                   .draw_count = 3,
                                                   .chain = 0,
                                                   .last_position = 99,
                                                   .resumes = true,
                                                   .is_edited = true}}),
      .tokens = integers(kRows),
      .positions = integers(kRows),
      .sequence_count = 2,
      .rows = kChunk + 3,
      .draws = 3,
      .chains = 1,
      .slots = {.tokens = probe.Upload<int32_t>({1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0}),
                .places = probe.Upload<SlotPlace>({{22, 0}, {}}),
                .tallies = probe.Upload(std::vector<uint32_t>(kTokens)),
                .vocabulary = kTokens,
                .table_blocks = 7}};
  const PassInputs inputs{integers(kRows),
                          integers(kRows),
                          integers(kRows),
                          integers(1),
                          probe.Upload(std::vector<SequenceRows>(kRows)),
                          integers(kRows),
                          probe.Upload(std::vector<SamplingRow>(kRows)),
                          kRows,
                          kRows,
                          kRows};
  const int32_t* drawn = probe.Upload<int32_t>({2, 7, 5});
  for (int pass = 0; pass < 3; ++pass) {
    probe.Run(&SamplingOperations::BeginPass, step, pass, drawn, inputs);
    probe.Run(&SamplingOperations::EndPass, step, pass, drawn + pass, inputs);
    for (const int32_t* each : {inputs.tokens, inputs.positions, inputs.drawn_rows}) {
      probe.Observe(each, kRows);
    }
  }
  probe.Observe(step.slots.tokens, kSlotTokens);
  probe.Observe(reinterpret_cast<const int32_t*>(step.slots.tallies), kTokens);
}

}  // namespace

void AddSamplingCases(std::vector<Case>& cases) {
  cases.insert(cases.end(), {{"Sample", 0, RunSample},
                             {"Score", kScoreTolerance, RunScore},
                             {"ZeroWords or PatchWords", 0, RunWordOperations},
                             {"BeginPass or EndPass", 0, RunPasses}});
}

}  // namespace conclave::kernels::self_check
