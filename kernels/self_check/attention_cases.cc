#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/cache_rows.h"
#include "base/status.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

// A device may round the softmax's weights to bfloat16, each by up to 2^-8. The values are at most
// 1, and the first row's result is such a value.
constexpr float kAttentionTolerance = 0x1p-6F;
constexpr float kRotationTolerance = 0x1p-12F;

// It ends in the second of CUDA's splits.
constexpr int kContextTokens = 270;

struct Step {
  const char* kernel;
  int rows;
};
constexpr Step kSteps[] = {{"decode", 1}, {"split prefill", 17}, {"prefill", 65}};

// A sequence that has just begun, then the last rows of a long one.
void RunAttention(Probe& probe, AttentionGeometry geometry, Encoding encoding, int rows) {
  const int pages = 1 + DivideRoundingUp(kContextTokens, kPageTokenMultiple);
  std::vector<int32_t> page_table(pages);
  std::iota(page_table.rbegin(), page_table.rend(), 0);
  const int key_width = geometry.kv_heads * geometry.head_size;
  const size_t cache_bytes =
      GroupedRowBytes(encoding, geometry.kv_heads, geometry.head_size) * pages * kPageTokenMultiple;
  const PagedCache cache{.pages = probe.Upload(std::vector<std::byte>(cache_bytes)),
                         .page_table = probe.Upload(page_table),
                         .encoding = encoding,
                         .page_tokens = kPageTokenMultiple,
                         .kv_heads = geometry.kv_heads,
                         .head_size = geometry.head_size};
  const auto last_rows = [&](int count) {
    return SequenceBatch{
        probe.Upload<SequenceRows>({{0, 1, 0, 0}, {1, count, kContextTokens - count, 1}}), 2};
  };
  const Rows keys = probe.RandomActivations(1 + kContextTokens, key_width);
  const Rows values = probe.RandomActivations(keys.count, key_width);
  probe.Run(&Device::StoreKeysAndValues, keys, values, last_rows(kContextTokens), cache);

  const Rows queries = probe.RandomActivations(1 + rows, geometry.heads * geometry.head_size);
  const Rows out = probe.RandomActivations(queries.count, queries.width);
  // Scores this far apart keep the results from averaging out to nothing.
  const float score_scale = 8 / std::sqrt(static_cast<float>(geometry.head_size));
  AttentionParams params{score_scale, geometry.window};
  if (geometry.has_sinks) params.sinks = probe.Upload(probe.FineValues(geometry.heads, 8));
  probe.Run(&Device::Attend, queries, last_rows(rows), cache, params, out);
  probe.Observe(out);
}

void RunRotaryFactors(Probe& probe, int head_size) {
  const int32_t* positions = probe.Upload<int32_t>({0, 1, 30'000, 1});
  const Rows out = probe.RandomRows(4, head_size / 2 * 2);
  probe.Run(&Device::RotaryFactors, positions, probe.Upload(probe.FineValues(head_size / 2)), 1.25F,
            out);
  probe.Observe(out);
}

void RunNormAndRotate(Probe& probe, AttentionGeometry geometry) {
  const int head_size = geometry.head_size;
  for (const Norm norm : {Norm{}, Norm{probe.Upload(probe.FineValues(head_size)), 1e-6F}}) {
    // The second pairing also leaves half of each head as it is.
    for (const auto& [pairing, pairs] :
         {std::pair(RotaryPairing::kHalves, head_size / 2),
          std::pair(RotaryPairing::kInterleaved, DivideRoundingUp(head_size, 4))}) {
      const Rows heads = probe.RandomActivations(3, geometry.heads * head_size);
      probe.Run(&Device::NormAndRotate, heads, head_size, norm,
                probe.RandomRows(heads.count, 2 * pairs), pairing);
      probe.Observe(heads);
    }
  }
}

// With few rows a GPU rotates and stores in the multiply's kernel.
void RunRotateAndStore(Probe& probe, AttentionGeometry geometry, Encoding encoding, int rows) {
  constexpr int kInputs = 8;
  const int head_size = geometry.head_size;
  const Norm norm{probe.Upload(probe.FineValues(head_size)), 1e-6F};
  const GqaInputs heads{probe.RandomActivations(rows, geometry.heads * head_size),
                        norm,
                        probe.RandomActivations(rows, geometry.kv_heads * head_size),
                        norm,
                        probe.RandomActivations(rows, geometry.kv_heads * head_size),
                        probe.RandomRows(rows, head_size / 2 * 2)};
  const size_t page_bytes =
      GroupedRowBytes(encoding, geometry.kv_heads, head_size) * kPageTokenMultiple;
  const PagedCache cache{probe.Upload(std::vector<std::byte>(page_bytes)),
                         probe.Upload<int32_t>({0}),
                         encoding,
                         kPageTokenMultiple,
                         geometry.kv_heads,
                         head_size};
  const SequenceBatch batch{probe.Upload<SequenceRows>({{0, rows, 1, 0}}), 1};
  const Rows out = probe.RandomActivations(rows, heads.queries.width);
  const MatrixFormat format{Encoding::kBfloat16, heads.keys.width, kInputs};
  const Projection projection[] = {{.weight = probe.RandomMatrix(format), .out = heads.keys},
                                   {.weight = probe.RandomMatrix(format), .out = heads.values}};
  probe.Run(&Device::Project, probe.RandomActivations(rows, kInputs), projection);
  probe.Run(&Device::RotateAndStore, heads, batch, cache);
  probe.Run(&Device::Attend, heads.queries, batch, cache,
            {2 / std::sqrt(static_cast<float>(head_size)), /*window=*/2}, out);
  for (const Rows observed : {heads.queries, heads.keys, heads.values, out})
    probe.Observe(observed);
}

}  // namespace

void AddAttentionCases(AttentionGeometry geometry, Encoding cache, std::vector<Case>& cases) {
  const std::string heads = fmt::format("{} heads over {} of size {}", geometry.heads,
                                        geometry.kv_heads, geometry.head_size);
  // Further key heads would only repeat the work of the first two.
  const int group = geometry.heads / geometry.kv_heads;
  geometry.kv_heads = std::min(geometry.kv_heads, 2);
  geometry.heads = group * geometry.kv_heads;
  // A longer window would hide nothing here.
  geometry.window = std::min(geometry.window, kContextTokens / 2);

  cases.push_back({fmt::format("RotaryFactors ({})", heads), kRotationTolerance,
                   [=](Probe& probe) { RunRotaryFactors(probe, geometry.head_size); }});
  cases.push_back({fmt::format("NormAndRotate ({})", heads), kActivationTolerance,
                   [=](Probe& probe) { RunNormAndRotate(probe, geometry); }});
  for (const Step step : kSteps) {
    // A cache's layout is the device's own, so only attention can show what was stored.
    cases.push_back(
        {fmt::format("StoreKeysAndValues and Attend ({}, {} cache, {}{})", heads,
                     EncodingName(cache), geometry.window > 0 ? "sliding " : "", step.kernel),
         kAttentionTolerance,
         [=](Probe& probe) { RunAttention(probe, geometry, cache, step.rows); }});
  }
  for (const int rows : {2, 3}) {
    cases.push_back(
        {fmt::format(
             "Project with NormAndRotate and StoreKeysAndValues before Attend ({}, {} rows)", heads,
             rows),
         cache == Encoding::kFloat8 ? kCodeTolerance : kAttentionTolerance,
         [=](Probe& probe) { RunRotateAndStore(probe, geometry, cache, rows); }});
  }
}

}  // namespace conclave::kernels::self_check
