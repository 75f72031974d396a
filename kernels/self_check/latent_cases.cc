#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/status.h"
#include "kernels/hyper_connection_row.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

// For what rounds to 16 bits along the way.
constexpr float kNarrowTolerance = 0x1p-6F;

struct LatentStep {
  const char* kernel;
  int first_position;
  int rows;
};
// The decoded row sees more than one of CUDA's splits.
constexpr LatentStep kLatentSteps[] = {{"decode", 299, 1}, {"prefill", 0, 65}};

LatentRowFormat FormatOf(const LatentGeometry& geometry, Encoding cache, Microscaling microscaling,
                         int width, int wide_channels) {
  if (!geometry.is_microscaled || cache != Encoding::kFloat8) return {cache, width, wide_channels};
  return {cache, width, 0, microscaling};
}

LatentCache CacheOf(Probe& probe, LatentRowFormat format, Rows rows) {
  const LatentCache cache = probe.EmptyCache(format, rows.count);
  probe.Run(&LatentOperations::StoreLatents, rows, probe.OneSequence(0, rows.count), cache);
  return cache;
}

void RunCopyRuns(Probe& probe) {
  const Rows out = probe.RandomActivations(3, 2 * 70);
  const Rows in = probe.RandomActivations(2, 300);
  probe.Run(&LatentOperations::CopyRuns, {in.data, 1, 300, in.type}, {3, 2, 67}, HeadsOf(out, 70));
  probe.Observe(out);
}

void RunProjectHeads(Probe& probe) {
  constexpr int kHeads = 3;
  constexpr MatrixFormat kFormat{Encoding::kBfloat16, 20, 64};
  std::vector<Matrix> table(kHeads);
  for (Matrix& matrix : table) matrix = probe.RandomMatrix(kFormat);
  // One size for each of the multiply's kernels.
  for (const int rows : {2, 19}) {
    const Rows out = probe.RandomActivations(rows, kHeads * (kFormat.rows + 4));
    const Rows in = probe.RandomActivations(rows, kHeads * (kFormat.columns + 8));
    probe.Run(&LatentOperations::ProjectHeads, in,
              {probe.Upload(table), kHeads, kFormat.columns, kFormat.rows}, out);
    probe.Observe(out);
  }
}

void RunRotateAndStore(Probe& probe, const LatentGeometry& geometry, LatentRowFormat format) {
  constexpr int kRows = 2;
  const int width = geometry.width;
  const Norm norm{probe.Upload(probe.FineValues(width)), 1e-6F};
  const LatentInputs in{probe.RandomActivations(kRows, width),
                        {width, geometry.value_width, norm},
                        probe.RandomActivations(kRows, 2 * width),
                        {.head_size = width},
                        HeadsOf(probe.RandomActivations(kRows, 2 * width), width),
                        probe.RandomRows(kRows, geometry.rotary_size)};
  const LatentCache cache = probe.EmptyCache(format, kRows);
  const SequenceBatch batch = probe.OneSequence(0, kRows);
  // Values show what was stored, as far as a GPU takes them.
  constexpr int kWidestValue = 576;
  const int shown = std::min(width, kWidestValue);
  const Rows stored = probe.RandomActivations(kRows, 2 * shown);
  probe.Run(&LatentOperations::RotateAndStoreLatents, in, batch, cache);
  probe.Run(&LatentOperations::AttendToLatents, in.queries, batch,
            {.recent = cache, .window = 1, .value_width = shown}, stored);
  probe.Observe(in.queries);
  probe.Observe(stored);
}

void RunTailRotation(Probe& probe, const LatentGeometry& geometry) {
  const int width = geometry.width;
  const Norm norm{probe.Upload(probe.FineValues(width)), 1e-6F};
  for (const TailRotation& rotation :
       {TailRotation{width, geometry.value_width, norm, RotaryPairing::kHalves},
        TailRotation{width, width, {nullptr, norm.epsilon}},
        TailRotation{.head_size = width, .is_inverse = true}}) {
    const Rows heads = probe.RandomActivations(3, 2 * width);
    probe.Run(&LatentOperations::NormAndRotateTail, heads, rotation,
              probe.RandomRows(heads.count, geometry.rotary_size));
    probe.Observe(heads);
  }
}

// Each row's visible entries, from the second on if there is no room for all.
std::vector<int32_t> Selections(LatentStep step, int ratio, int per_row) {
  std::vector<int32_t> selected;
  for (int end = step.first_position + 1; end <= step.first_position + step.rows; ++end) {
    const int first = end / ratio > per_row ? 1 : 0;
    for (int entry = first; entry < first + per_row; ++entry) {
      selected.push_back(entry < end / ratio ? entry : kNoEntry);
    }
  }
  return selected;
}

void RunAttention(Probe& probe, const LatentGeometry& geometry, LatentRowFormat format,
                  LatentRowFormat entry_format, LatentStep step) {
  // Further heads would only repeat the work of CUDA's first two tiles.
  const int heads = std::min(geometry.heads, step.rows == 1 ? 40 : 3);
  const int length = step.first_position + step.rows;
  LatentAttention attention{
      .recent = CacheOf(probe, format, probe.RandomActivations(length, format.width)),
      .window = std::min(geometry.window, 128),
      // Scores this far apart keep the results from averaging out to nothing.
      .score_scale = 8 / std::sqrt(static_cast<float>(format.width)),
      .value_width = geometry.value_width};
  if (geometry.has_sinks) attention.sinks = probe.Upload(probe.FineValues(heads, 8));
  // Whatever the model's ratio, this one makes many entries of few tokens.
  constexpr int kRatio = 2;
  if (geometry.ratio > 0 && geometry.pool == 0) {
    attention.compressed =
        CacheOf(probe, entry_format, probe.RandomActivations(length / kRatio, format.width));
    attention.compressed.tokens_per_row = kRatio;
  }
  if (geometry.index_heads > 0) {
    attention.pool = std::max(geometry.pool, 1);
    const int run = geometry.pool > 0 ? geometry.pool : kRatio;
    attention.selected_per_row = DivideRoundingUp(280, run);
    attention.selected = probe.Upload(Selections(step, run, attention.selected_per_row));
  }
  if (geometry.has_own_rows) {
    attention.own_per_row = 3;
    const Rows own = probe.RandomActivations(step.rows * attention.own_per_row, format.width);
    std::byte* encoded = probe.Allocate(own.count * format.bytes());
    probe.Run(&LatentOperations::EncodeLatents, own, format, encoded);
    attention.own = encoded;
  }
  const Rows out = probe.RandomActivations(step.rows, heads * geometry.value_width);
  probe.Run(&LatentOperations::AttendToLatents,
            probe.RandomActivations(step.rows, heads * format.width),
            probe.OneSequence(step.first_position, step.rows), attention, out);
  probe.Observe(out);
}

// The second of two entries, whose first token was in an earlier step.
void RunCompress(Probe& probe, const LatentGeometry& geometry, LatentRowFormat format,
                 Pooling pooling) {
  const int ratio = geometry.ratio;
  const int width = (pooling == Pooling::kSoftmax ? geometry.runs_per_entry : 1) * format.width;
  const int past = std::min(ratio + 1, 2 * ratio - 1);
  const int rows = 2 * ratio - past;
  const auto make_past = [&] {
    return CacheOf(probe, {Encoding::kFloat32, width}, probe.RandomRows(past, width));
  };
  Compressor compressor{.entries = probe.EmptyCache(format, 2),
                        .past_values = make_past(),
                        .past_gates = make_past(),
                        .position_bias = probe.Upload(probe.FineValues(ratio * width, 4)),
                        .norm = {probe.Upload(probe.FineValues(format.width)), 1e-6F},
                        .inverse_frequencies = probe.Upload(probe.FineValues(format.width)),
                        .rotary_pairs = std::min(geometry.rotary_size, format.width) / 2,
                        .pooling = pooling,
                        .rotates_start = pooling == Pooling::kMean,
                        .unrotated = probe.RandomActivations(rows, format.width)};
  if (pooling != Pooling::kSoftmax) compressor.position_bias = nullptr;
  const LatentAttention reading{
      .recent = compressor.entries, .window = 1, .value_width = format.width};
  compressor.entries.tokens_per_row = ratio;
  const Rows values = probe.RandomRows(rows, width);
  const Rows gates = probe.RandomRows(rows, width);
  probe.Run(&LatentOperations::Compress, values, gates, probe.OneSequence(past, rows), compressor);

  // A cache's layout is the device's own, so only attention can show what was stored.
  const Rows out = probe.RandomActivations(1, format.width);
  probe.Run(&LatentOperations::AttendToLatents, probe.RandomActivations(1, format.width),
            probe.OneSequence(1, 1), reading, out);
  // Neighbouring FP4 codes lie too far apart for any tolerance.
  if (format.microscaling != Microscaling::kNvfp4) probe.Observe(out);
  probe.Observe(compressor.unrotated);
}

// Index scores of such values are exact, so every device must rank them alike.
std::vector<float> SmallIntegers(Probe& probe, int count, int width) {
  std::vector<float> values(static_cast<size_t>(count) * width);
  for (float& value : values) value = static_cast<float>(probe.RandomBelow(5) - 2);
  return values;
}

// A row with room for every entry, then one that must choose.
void RunSelectEntries(Probe& probe, const LatentGeometry& geometry, Encoding encoding) {
  const int count = std::min(geometry.chosen_entries, 4096);
  const int entries = 2 * count + 300;
  const LatentRowFormat format =
      FormatOf(geometry, encoding, Microscaling::kMxfp4, geometry.index_width, 0);
  const auto activations = [&](int rows, int width) {
    return probe.NarrowRows(SmallIntegers(probe, rows, width), width);
  };
  const int heads = geometry.index_heads;
  EntrySearch search{activations(2, heads * format.width),
                     {probe.Upload(SmallIntegers(probe, 2, heads)), 2, heads},
                     CacheOf(probe, format, activations(entries, format.width)),
                     count};
  int32_t* out = probe.Upload(std::vector<int32_t>(2 * count, entries));
  const SequenceBatch batch{
      probe.Upload<SequenceRows>({{0, 1, count / 2, 0}, {1, 1, entries - 1, 0}}), 2};
  probe.Run(&LatentOperations::SelectEntries, search, batch, out);
  probe.Observe(out, 2 * count);
  if (geometry.candidate_rows == 0) return;

  EntrySearch among_blocks = search;
  among_blocks.block_rows = search.block_rows = geometry.candidate_rows;
  among_blocks.ranks_blocks = true;
  among_blocks.count = search.candidates_per_row = entries / search.block_rows * 2 / 3;
  int32_t* blocks = probe.Upload(std::vector<int32_t>(2 * among_blocks.count, entries));
  search.candidates = blocks;
  probe.Run(&LatentOperations::SelectEntries, among_blocks, batch, blocks);
  probe.Observe(blocks, 2 * among_blocks.count);
  probe.Run(&LatentOperations::SelectEntries, search, batch, out);
  probe.Observe(out, 2 * count);
}

constexpr int kStreamRows = 5;
constexpr int kStreamWidth = 300;

void RunReadStreams(Probe& probe, int n) {
  const int outputs = n + ReturnsWidth(n);
  const Rows streams = probe.RandomRows(kStreamRows, n * kStreamWidth);
  HyperConnection connection{
      .projection = probe.Upload(probe.FineValues(outputs * streams.width, 0.05F)),
      .bases = probe.Upload(probe.FineValues(outputs)),
      .scales = probe.Upload<float>({1, -2, 1.5F}),
      .streams = n,
      .iterations = 3,
      .epsilon = 1e-6F,
      .norm_epsilon = 1e-6F};
  for (const Rows returns : {probe.RandomRows(kStreamRows, ReturnsWidth(n)), Rows{}}) {
    const Rows out = probe.RandomRows(kStreamRows, kStreamWidth);
    probe.Run(&LatentOperations::ReadStreams, streams, connection, returns, out);
    probe.Observe(out);
    if (returns.data != nullptr) probe.Observe(returns);
  }
  const Rows lagging = probe.RandomRows(kStreamRows, n);
  const Rows out = probe.RandomRows(kStreamRows, kStreamWidth);
  connection.lagging = lagging.floats();
  probe.Run(&LatentOperations::ReadStreams, streams, connection, Rows{}, out);
  probe.Observe(out);
  probe.Observe(lagging);
}

void RunSumStreams(Probe& probe, int n) {
  const Rows streams = probe.RandomRows(kStreamRows, n * kStreamWidth);
  for (const Rows weights : {probe.RandomRows(kStreamRows, n), Rows{}}) {
    const Rows out = probe.RandomRows(kStreamRows, kStreamWidth);
    probe.Run(&LatentOperations::SumStreams, streams, weights.floats(), out);
    probe.Observe(out);
  }
}

void RunWriteStreams(Probe& probe, int n) {
  const Rows streams = probe.RandomRows(kStreamRows, n * kStreamWidth);
  const Rows in = probe.RandomRows(kStreamRows, kStreamWidth);
  probe.Run(&LatentOperations::WriteStreams, in, probe.RandomRows(kStreamRows, ReturnsWidth(n)),
            streams);
  probe.Observe(streams);
}

}  // namespace

void AddLatentCases(const LatentGeometry& geometry, Encoding cache, std::vector<Case>& cases) {
  const LatentRowFormat format =
      FormatOf(geometry, cache, Microscaling::kMxfp8, geometry.width, geometry.rotary_size);
  const LatentRowFormat entry = geometry.pool > 0 ? LatentRowFormat{cache, geometry.index_width}
                                                  : FormatOf(geometry, cache, Microscaling::kNvfp4,
                                                             geometry.width, geometry.rotary_size);
  const std::string rows = fmt::format("{} rows of {}", EncodingName(cache), geometry.width);
  cases.push_back({"CopyRuns", 0, RunCopyRuns});
  cases.push_back({"ProjectHeads", kNarrowTolerance, RunProjectHeads});
  cases.push_back({fmt::format("NormAndRotateTail (heads of size {})", geometry.width),
                   kActivationTolerance, [=](Probe& probe) { RunTailRotation(probe, geometry); }});
  for (const LatentStep step : kLatentSteps) {
    cases.push_back({fmt::format("StoreLatents and AttendToLatents ({}, {})", rows, step.kernel),
                     kNarrowTolerance,
                     [=](Probe& probe) { RunAttention(probe, geometry, format, entry, step); }});
  }
  cases.push_back({fmt::format("RotateAndStoreLatents ({})", rows),
                   cache == Encoding::kFloat8 ? kCodeTolerance : kNarrowTolerance,
                   [=](Probe& probe) { RunRotateAndStore(probe, geometry, format); }});
  for (const Pooling pooling : {Pooling::kSoftmax, Pooling::kMean, Pooling::kLast}) {
    if (geometry.ratio == 0) break;
    cases.push_back({fmt::format("Compress ({}, {} tokens to each)", rows, geometry.ratio),
                     cache == Encoding::kFloat8 ? kCodeTolerance : kNarrowTolerance,
                     [=](Probe& probe) { RunCompress(probe, geometry, entry, pooling); }});
  }
  if (geometry.index_heads > 0) {
    cases.push_back({fmt::format("SelectEntries ({} heads of size {}, {} cache)",
                                 geometry.index_heads, geometry.index_width, EncodingName(cache)),
                     0, [=](Probe& probe) { RunSelectEntries(probe, geometry, cache); }});
  }
}

void AddStreamCases(int streams, std::vector<Case>& cases) {
  cases.push_back(
      {"ReadStreams", kFloatTolerance, [=](Probe& probe) { RunReadStreams(probe, streams); }});
  cases.push_back(
      {"SumStreams", kFloatTolerance, [=](Probe& probe) { RunSumStreams(probe, streams); }});
  cases.push_back(
      {"WriteStreams", kFloatTolerance, [=](Probe& probe) { RunWriteStreams(probe, streams); }});
}

}  // namespace conclave::kernels::self_check
