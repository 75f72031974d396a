#include "kernels/cuda/trial/attention_jobs.h"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "kernels/block_float8.h"

namespace conclave::kernels::cuda {
namespace {

using self_check::Probe;

// Quarter turns are exact, so every device caches the same.
Rows QuarterTurns(Probe& probe, int rows, int width) {
  std::vector<float> factors;
  for (int row = 0; row < rows; ++row) {
    for (int index = 0; index < width; ++index) {
      const bool is_sine = index >= width / 2;
      factors.push_back(((row + index) % 2 == 1) == is_sine ? 1 : 0);
    }
  }
  return {probe.Upload(factors), rows, width};
}

// Runs of unlike magnitudes get unlike scales in an FP8 cache, so that a misplaced one shows.
Rows UnevenRows(Probe& probe, int count, int width) {
  std::vector<float> values = probe.CoarseValues(static_cast<size_t>(count) * width);
  int exponent = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    if (index % width % kLatentScaleChannels == 0) exponent = -probe.RandomBelow(3);
    values[index] = std::ldexp(values[index], exponent);
  }
  return probe.NarrowRows(values, width);
}

}  // namespace

ChunkedStep::ChunkedStep(Probe& probe, const std::vector<Part>& parts) {
  std::vector<SequenceRows> sequences;
  std::vector<SequenceRows> earlier;
  for (const Part& part : parts) {
    sequences.push_back({rows, part.rows, part.earlier, pages});
    if (part.earlier > 0) earlier.push_back({earlier_rows, part.earlier, 0, pages});
    if (part.rows >= kLeastChunkRows) chunks.push_back(sequences.back());
    rows += part.rows;
    earlier_rows += part.earlier;
    pages += DivideRoundingUp(part.earlier + part.rows, kPageTokenMultiple);
  }
  std::vector<int32_t> reversed(pages);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  page_table = probe.Upload(reversed);
  batch = {probe.Upload(sequences), static_cast<int>(sequences.size()), NewBatchStamp()};
  earlier_batch = {probe.Upload(earlier), static_cast<int>(earlier.size())};
}

PagedCache FilledGqaCache(Probe& probe, const ChunkedStep& step, int kv_heads, int head_size,
                          Encoding encoding) {
  const size_t page_bytes = GroupedRowBytes(encoding, kv_heads, head_size) * kPageTokenMultiple;
  const PagedCache cache{probe.Allocate(page_bytes * step.pages),
                         step.page_table,
                         encoding,
                         kPageTokenMultiple,
                         kv_heads,
                         head_size};
  for (const auto& [batch, rows] :
       {std::pair{step.earlier_batch, step.earlier_rows}, {step.batch, step.rows}}) {
    const Rows keys = UnevenRows(probe, rows, kv_heads * head_size);
    probe.Run(&Device::StoreKeysAndValues, keys, UnevenRows(probe, rows, keys.width), batch, cache);
  }
  return cache;
}

TrialJob GqaJob(Probe& probe, const ChunkedStep& step, AttentionGeometry geometry, Encoding cache) {
  const PagedCache paged =
      FilledGqaCache(probe, step, geometry.kv_heads, geometry.head_size, cache);
  const Rows queries = probe.RandomActivations(step.rows, geometry.heads * geometry.head_size);
  const Rows out = probe.RandomActivations(step.rows, queries.width);
  const auto queue = [=, &probe] {
    // Scores this far apart keep the results from averaging out to nothing.
    probe.Run(&Device::Attend, queries, step.batch, paged, {0.5F, geometry.window, step.chunks},
              out);
  };
  return {queue, out};
}

TrialJob MlaJob(Probe& probe, const ChunkedStep& step, MlaShape shape) {
  constexpr int kKeySize = 128;
  constexpr int kRotarySize = 64;
  const LatentRowFormat format{shape.cache, shape.latent_size + kRotarySize, kRotarySize};
  const auto matrices = [&](int inputs, int outputs) {
    MatrixFormat weights{shape.weights, outputs, inputs};
    if (weights.is_quantized()) weights.group = {kScaleBlock, kScaleBlock};
    std::vector<Matrix> table(shape.heads);
    for (Matrix& matrix : table) matrix = probe.RandomMatrix(weights);
    return HeadMatrices{probe.Upload(table), shape.heads, inputs, outputs};
  };
  MlaAttention mla{.inputs = {.latents = probe.RandomActivations(step.rows, format.width),
                              .latent_rotation = {.head_size = format.width},
                              .queries = probe.RandomActivations(
                                  step.rows, shape.heads * (kKeySize + kRotarySize)),
                              .query_rotation = {.head_size = kKeySize + kRotarySize},
                              .factors = QuarterTurns(probe, step.rows, kRotarySize)},
                   .cache = {probe.Allocate(format.bytes() * step.pages * kPageTokenMultiple),
                             step.page_table, format, kPageTokenMultiple},
                   .to_latent = matrices(kKeySize, shape.latent_size),
                   .from_latent = matrices(shape.latent_size, kKeySize),
                   .score_scale = 4 / std::sqrt(static_cast<float>(kKeySize * shape.latent_size))};
  mla.working = probe.RandomActivations(step.rows, mla.working_width());
  probe.Run(&LatentOperations::StoreLatents, UnevenRows(probe, step.earlier_rows, format.width),
            step.earlier_batch, mla.cache);
  const Rows out = probe.RandomActivations(step.rows, shape.heads * kKeySize);
  // The operation overwrites its inputs, and not alike on every path.
  const std::array inputs{mla.inputs.latents, mla.inputs.queries};
  std::vector<float> queries = probe.CoarseValues(static_cast<size_t>(step.rows) * inputs[1].width);
  // The other channels grow on their way to the latent, and would drown these.
  for (size_t index = 0; index < queries.size(); ++index) {
    if (index % (kKeySize + kRotarySize) >= kKeySize) queries[index] *= 16;
  }
  const std::array originals{probe.RandomActivations(step.rows, inputs[0].width),
                             probe.NarrowRows(queries, inputs[1].width)};
  const auto queue = [=, &probe]() mutable {
    for (size_t index = 0; index < inputs.size(); ++index) {
      probe.Run(&LatentOperations::CopyRuns, HeadsOf(originals[index], 0),
                {step.rows, 1, inputs[index].width}, HeadsOf(inputs[index], 0));
    }
    mla.chunks = step.chunks;
    probe.Run(&LatentOperations::AttendMla, mla, step.batch, out);
  };
  return {queue, out};
}

}  // namespace conclave::kernels::cuda
