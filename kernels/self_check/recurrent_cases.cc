#include <algorithm>
#include <array>

#include "base/status.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

struct RecurrentStep {
  int first_position;
  int rows;
};
// The second restores a state and replays, and the third starts from one that the second saved.
constexpr std::array<RecurrentStep, 3> kRecurrentSteps = {{{0, 21}, {21, 14}, {35, 1}}};
constexpr int kRecurrentTokens = 36;

void RunConvolve(Probe& probe) {
  constexpr int kWidth = 300;
  constexpr int kTaps = 4;
  for (const bool is_dilated : {false, true}) {
    const Convolution convolution{probe.Upload(probe.FineValues(size_t{kTaps} * kWidth)), kTaps,
                                  is_dilated ? 3 : 1,
                                  probe.EmptyCache({Encoding::kFloat32, kWidth}, kRecurrentTokens),
                                  /*accumulates=*/is_dilated};
    for (const auto [first, rows] : kRecurrentSteps) {
      // The last row is padding.
      const Rows out = probe.RandomRows(rows + 1, kWidth);
      probe.Run(&RecurrentOperations::Convolve, probe.RandomRows(out.count, kWidth),
                probe.OneSequence(first, rows), convolution, out);
      probe.Observe(out);
    }
  }
}

void RunDeltaRule(Probe& probe, const DeltaGeometry& geometry) {
  constexpr int kKeyHeads = 2;
  const int heads = kKeyHeads * geometry.heads_per_key;
  const int decays = heads * (geometry.decays_by_channel ? geometry.key_size : 1);
  DeltaRule rule{.decays = {.width = decays},
                 .strengths = {.width = heads},
                 .key_heads = kKeyHeads,
                 .key_size = geometry.key_size,
                 .value_size = geometry.value_size,
                 .log_rates = probe.Upload(probe.FineValues(heads, 0.3F)),
                 // The state is then remembered for long enough to matter.
                 .decay_biases = probe.Upload(std::vector<float>(decays, -4)),
                 .least_decay = geometry.least_decay};
  rule.states = probe.EmptyCache({Encoding::kFloat32, heads * rule.key_size * rule.value_size},
                                 kRecurrentTokens / kTokensPerState);
  rule.past = probe.EmptyCache({Encoding::kFloat32, rule.past_width()}, kRecurrentTokens);
  for (const auto [first, live] : kRecurrentSteps) {
    const int rows = live + 1;
    rule.queries = HeadsOf(probe.RandomRows(rows, kKeyHeads * rule.key_size), rule.key_size);
    rule.keys = HeadsOf(probe.RandomRows(rows, kKeyHeads * rule.key_size), rule.key_size);
    rule.values = HeadsOf(probe.RandomRows(rows, heads * rule.value_size), rule.value_size);
    rule.decays = probe.RandomRows(rows, decays);
    rule.strengths = probe.RandomRows(rows, heads);
    const Rows out = probe.RandomActivations(rows, heads * rule.value_size);
    probe.Run(&RecurrentOperations::RunDeltaRule, rule, probe.OneSequence(first, live), out);
    probe.Observe(out);
  }
}

void RunLookUpNgrams(Probe& probe, MatrixFormat format) {
  constexpr int kTokens = 6;
  format.rows = 40;
  format.group.rows = std::min(format.group.rows, format.rows);
  std::vector<TablePart> parts(2);
  for (TablePart& part : parts) {
    const HostMatrix matrix = probe.RandomHostMatrix(format);
    part = {probe.Upload(matrix.values),
            format.is_quantized() ? probe.Upload(matrix.scales) : nullptr};
  }
  NgramLookup lookup{
      .padding_token = 2,
      .longest = 3,
      .heads = 2,
      .multipliers = probe.Upload<int64_t>({21572805856291571, 1362480118859725, -7}),
      .primes = probe.Upload<int64_t>({13, 17, 19, 23}),
      .offsets = probe.Upload<int64_t>({0, 13, 30, 49}),
      .table = {probe.Upload(parts), 2, format},
      .past = probe.EmptyCache({Encoding::kFloat32, 1}, kRecurrentTokens)};
  for (const bool restarts : {false, true}) {
    lookup.restarts = restarts;
    lookup.ids = restarts ? nullptr : probe.Upload<int32_t>({0, 1, 1, 3, 2, 0});
    for (const auto [first, rows] : kRecurrentSteps) {
      std::vector<int32_t> tokens(rows + 1);
      for (int32_t& token : tokens) token = probe.RandomBelow(kTokens);
      lookup.tokens = probe.Upload(tokens);
      const Rows out = probe.RandomActivations(rows + 1, lookup.rows_of_a_token() * format.columns);
      probe.Run(&RecurrentOperations::LookUpNgrams, lookup, probe.OneSequence(first, rows), out);
      probe.Observe(out);
    }
  }
}

}  // namespace

void AddDeltaCases(const DeltaGeometry& geometry, std::vector<Case>& cases) {
  cases.push_back({"Convolve", kFloatTolerance, RunConvolve});
  cases.push_back({fmt::format("RunDeltaRule (keys of size {} and values of size {})",
                               geometry.key_size, geometry.value_size),
                   kActivationTolerance, [=](Probe& probe) { RunDeltaRule(probe, geometry); }});
}

void AddNgramCases(const MatrixFormat& table, std::vector<Case>& cases) {
  cases.push_back({fmt::format("LookUpNgrams ({} table)", EncodingName(table.encoding)),
                   kActivationTolerance, [=](Probe& probe) { RunLookUpNgrams(probe, table); }});
}

}  // namespace conclave::kernels::self_check
