#include "kernels/cuda/library_prefill.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/libraries/dense_operands.h"
#include "kernels/cuda/libraries/library_uses.h"
#include "kernels/cuda/multiply/weight_layout.h"
#include "kernels/cuda/rows/rowwise.h"

namespace conclave::kernels::cuda {
namespace {

constexpr Encoding kType = Encoding::kBfloat16;
constexpr int64_t kValueBytes = BytesPerValue(kType);

int ContextOf(const SequenceRows& chunk) { return chunk.first_position + chunk.row_count; }

int BlocksOf(const SequenceRows& chunk, int heads) {
  return DivideRoundingUp(chunk.row_count, kFlashInferTileRows) * heads;
}

// The own kernels tell their sequences by the number of rows alone, so a chunk that does not suit
// the library keeps all shorter ones from it too.
int FewestRows(Chunks chunks, auto suits) {
  int longest_left = 0;
  for (const SequenceRows& chunk : chunks) {
    if (!suits(chunk)) longest_left = std::max(longest_left, chunk.row_count);
  }
  int fewest = kNoRowLimit;
  for (const SequenceRows& chunk : chunks) {
    if (chunk.row_count > longest_left) fewest = std::min(fewest, chunk.row_count);
  }
  return fewest;
}

// As many heads as fit, in bands of about one size. It is 0 if not even one does.
int BandOf(int heads, int64_t room_bytes, int64_t bytes_of_a_head) {
  const auto fitting =
      static_cast<int>(std::clamp<int64_t>(room_bytes / bytes_of_a_head, 0, heads));
  return fitting == 0 ? 0 : DivideRoundingUp(heads, DivideRoundingUp(heads, fitting));
}

// The chunk's rows, from head `first` on.
StridedHeads HeadsFrom(Rows rows, const SequenceRows& chunk, int first, int head_size) {
  return {rows.slice(chunk.first_row, 0).at(int64_t{first} * head_size), rows.width, head_size};
}

StridedHeads AllHeads(Rows rows, int head_size) { return {rows.data, rows.width, head_size}; }

// Where one chunk's expansion lies in the working rows.
struct Expansion {
  Expansion(const MlaAttention& mla, const SequenceRows& chunk) {
    constexpr int kPadding = 5 * 256;  // the cutter aligns each of the five
    const int context = ContextOf(chunk);
    const int latent_size = mla.from_latent.inputs;
    const int key_size = mla.query_size();
    const int value_size = mla.from_latent.outputs;
    const int64_t room = kValueBytes * mla.working.count * mla.working.width - kPadding -
                         kValueBytes * context * mla.cache.format.width;
    band = BandOf(mla.to_latent.heads, room,
                  kValueBytes * (int64_t{context} * (key_size + value_size) +
                                 int64_t{latent_size} * value_size));
    ScratchCutter cutter({static_cast<std::byte*>(mla.working.data),
                          BytesPerValue(kType) * mla.working.count * mla.working.width});
    const auto take = [&](int width) {
      return Rows{cutter.Take<uint16_t>(int64_t{context} * width), context, width, kType};
    };
    latents = take(latent_size);
    tails = take(mla.inputs.factors.width);
    keys = take(band * key_size);
    values = take(band * value_size);
    weights = cutter.Take<std::byte>(kValueBytes * band * latent_size * value_size);
  }

  int band = 0;
  Rows latents;
  Rows tails;
  Rows keys;
  Rows values;
  std::byte* weights = nullptr;  // of a band: first its keys', and then its values'
};

}  // namespace

void LibraryPrefill::Prefill(const DensePrefill& prefill) {
  gates_.CountJob();
  stream_.Queue("Prefill", [&] {
    if (const char* error = PrefillWithFlashInfer(stream_.get(), prefill)) {
      stream_.Fail(Internal("FlashInfer cannot attend: {}", error), "Prefill");
    }
  });
}

int LibraryPrefill::Attend(Rows queries, const PagedCache& cache, const AttentionParams& params,
                           Rows out) {
  const int size = cache.head_size;
  if (!gates_.admits(Library::kGqaPrefill) || !CanPrefill(size, size, cache.encoding) ||
      !IsAlignedBfloat16(queries) || !IsAlignedBfloat16(out)) {
    return kNoRowLimit;
  }
  const int group = queries.width / size / cache.kv_heads;
  const auto band_of = [&](const SequenceRows& chunk) {
    return BandOf(cache.kv_heads, static_cast<int64_t>(memory_.scratch.bytes),
                  2 * kValueBytes * size * ContextOf(chunk));
  };
  // The own kernel runs all its sequences at once, so the library must fill the card with one.
  const int fewest = FewestRows(params.chunks, [&](const SequenceRows& chunk) {
    return (params.window == 0 || params.window >= ContextOf(chunk)) &&
           BlocksOf(chunk, band_of(chunk) * group) >= memory_.multiprocessors * 3 / 4;
  });

  for (const SequenceRows& chunk : params.chunks) {
    if (chunk.row_count < fewest) continue;
    const int band = band_of(chunk);
    for (int first = 0; first < cache.kv_heads; first += band) {
      const int kv_heads = std::min(band, cache.kv_heads - first);
      const Rows keys{memory_.scratch.data, ContextOf(chunk), kv_heads * size, kType};
      const Rows values = keys.slice(keys.count, keys.count);
      stream_.QueueCall("GatherKeysAndValues", GatherKeysAndValues, cache, chunk.table_offset,
                        first, keys, values);
      Prefill({.queries = HeadsFrom(queries, chunk, first * group, size),
               .keys = AllHeads(keys, size),
               .values = AllHeads(values, size),
               .out = HeadsFrom(out, chunk, first * group, size),
               .rows = chunk.row_count,
               .context = keys.count,
               .heads = kv_heads * group,
               .kv_heads = kv_heads,
               .key_size = size,
               .value_size = size,
               .score_scale = params.score_scale});
    }
  }
  return fewest;
}

int LibraryPrefill::FewestRowsToExpand(const MlaAttention& mla) const {
  const int value_size = mla.from_latent.outputs;
  if (!gates_.admits(Library::kMlaPrefill) ||
      !CanPrefill(mla.query_size(), value_size, mla.cache.format.encoding) ||
      mla.to_latent.inputs != value_size || mla.from_latent.inputs % kStepColumns != 0 ||
      !IsAlignedBfloat16(mla.inputs.queries) || !IsAlignedBfloat16(mla.working)) {
    return kNoRowLimit;
  }
  // It is so much the faster that a quarter of the card will do.
  return FewestRows(mla.chunks, [&](const SequenceRows& chunk) {
    const int blocks = BlocksOf(chunk, Expansion(mla, chunk).band);
    return blocks >= DivideRoundingUp(memory_.multiprocessors, 4);
  });
}

void LibraryPrefill::Expand(const MlaAttention& mla, const SequenceRows& chunk, Rows out) {
  const Expansion staged(mla, chunk);
  const int context = ContextOf(chunk);
  const int key_size = mla.query_size();
  const int value_size = mla.from_latent.outputs;
  const auto copy_to_keys = [&](Runs from, RunCounts counts, int first_channel) {
    stream_.QueueCall("CopyRuns", CopyRuns, from, counts,
                      HeadsOf(staged.keys, key_size, first_channel));
  };
  stream_.QueueCall("GatherLatents", GatherLatents, mla.cache, chunk.table_offset, staged.latents,
                    staged.tails);
  // Every head has the same rotary channels.
  copy_to_keys(HeadsOf(staged.tails, 0), {context, staged.band, staged.tails.width}, value_size);

  for (int first = 0; first < mla.to_latent.heads; first += staged.band) {
    const int heads = std::min(staged.band, mla.to_latent.heads - first);
    const Rows products{staged.values.data, context, heads * value_size, kType};
    const auto expand = [&](const HeadMatrices& all, bool transposes) {
      Matrix weight;
      stream_.Queue("StackHeads", [&] {
        weight = StackHeads(stream_.get(), {all.table + first, heads, all.inputs, all.outputs},
                            transposes, staged.weights);
      });
      multiplier_.Multiply("Expand", {.in = staged.latents,
                                      .rows = context,
                                      .projections = {{.weight = weight, .out = products}}});
    };
    expand(mla.to_latent, /*transposes=*/true);
    copy_to_keys(HeadsOf(products, value_size), {context, heads, value_size}, 0);
    expand(mla.from_latent, /*transposes=*/false);
    Prefill({.queries = HeadsFrom(mla.inputs.queries, chunk, first, key_size),
             .keys = AllHeads(staged.keys, key_size),
             .values = AllHeads(products, value_size),
             .out = HeadsFrom(out, chunk, first, value_size),
             .rows = chunk.row_count,
             .context = context,
             .heads = heads,
             .kv_heads = heads,
             .key_size = key_size,
             .value_size = value_size,
             .score_scale = mla.score_scale});
  }
}

}  // namespace conclave::kernels::cuda
