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
  const std::vector<SamplingRow> rows{{},
                                      {.allowed = allowed},
                                      {.first_edit = 0, .edit_count = 2},
                                      {.seed = 1, .position = 7, .temperature = 1},
                                      {.seed = 2, .temperature = 2, .top_k = 5},
                                      {.seed = 3, .temperature = 1, .min_p = 0.2F, .top_p = 0.3F}};
  const Rows logits = RandomVocabularyRows(probe, static_cast<int>(rows.size()));
  const LogitEdit* edits = probe.Upload<LogitEdit>({{3, 2, -1}, {kVocabulary - 1, 1, 20}});
  int32_t* tokens = probe.Upload(std::vector<int32_t>(rows.size(), -2));
  probe.Run(&SamplingOperations::Sample, logits, probe.Upload(rows), edits, tokens);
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

}  // namespace

void AddSamplingCases(std::vector<Case>& cases) {
  cases.insert(cases.end(), {{"Sample", 0, RunSample}, {"Score", kScoreTolerance, RunScore}});
}

}  // namespace conclave::kernels::self_check
