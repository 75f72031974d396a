// Keys and values are never expanded, not even in prefill, where that would be less arithmetic: a
// row's bits must not depend on the kind of step that computed it.
#include "worker/runner/latent_attention.h"

#include <algorithm>
#include <array>

#include "kernels/latent_operations.h"

namespace conclave::worker {
namespace {

// The part of each head from `first_channel` on.
kernels::Runs HeadsOf(kernels::Rows rows, int head_size, int first_channel = 0) {
  return {rows.data + first_channel, rows.width, head_size};
}

class LatentAttender {
 public:
  LatentAttender(const LatentLayer& layer, kernels::Rows in, kernels::SequenceBatch batch,
                 const Workspace& space, kernels::Device& device)
      : layer_(layer),
        spec_(layer.spec),
        weights_(layer.weights),
        rotary_size_(layer.spec.latent->rotary_size),
        in_(in),
        batch_(batch),
        space_(space),
        device_(device),
        operations_(device.latent()) {}

  kernels::Rows Attend(const model::ExpansionSpec& expansion) {
    const int latent_size = spec_.head_size - rotary_size_;
    const int query_size = expansion.key_size + rotary_size_;
    const kernels::Rows queries = RowsIn(space_.values, spec_.heads * query_size);
    ProjectAndCache(queries, latent_size);
    operations_.NormAndRotateTail(queries, {.head_size = query_size, .pairing = layer_.pairing},
                                  layer_.rotary_factors);

    const kernels::Rows absorbed = RowsIn(space_.queries, spec_.heads * spec_.head_size);
    ProjectParts(HeadsOf(queries, query_size), weights_.to_latent,
                 {spec_.heads, expansion.key_size, latent_size},
                 HeadsOf(absorbed, spec_.head_size));
    operations_.CopyRuns(HeadsOf(queries, query_size, expansion.key_size),
                         {in_.count, spec_.heads, rotary_size_},
                         HeadsOf(absorbed, spec_.head_size, latent_size));

    const kernels::Rows attended = RowsIn(space_.attended, spec_.heads * latent_size);
    operations_.AttendToLatents(absorbed, batch_,
                                {.recent = layer_.caches[Store::kRecent],
                                 .score_scale = spec_.score_scale,
                                 .value_width = latent_size},
                                attended);
    return ProjectFromLatents(attended, spec_.heads, expansion.value_size);
  }

  kernels::Rows Attend(const model::CompressionSpec& compression) {
    const kernels::Rows queries = RowsIn(space_.queries, spec_.heads * spec_.head_size);
    ProjectAndCache(queries, spec_.head_size);
    operations_.NormAndRotateTail(queries,
                                  {.head_size = spec_.head_size,
                                   .normed_channels = spec_.head_size,
                                   .norm = {.epsilon = spec_.latent->norm_epsilon}},
                                  layer_.rotary_factors);
    if (compression.ratio > 0) Compress(weights_.entries, kEntryStores);
    const int32_t* selected =
        compression.indexer.heads > 0 ? SelectEntries(compression.indexer) : nullptr;

    const kernels::Rows attended = RowsIn(space_.attended, queries.width);
    operations_.AttendToLatents(queries, batch_,
                                {.recent = layer_.caches[Store::kRecent],
                                 .window = spec_.window,
                                 .compressed = layer_.caches[Store::kEntries],
                                 .selected = selected,
                                 .selected_per_row = compression.indexer.chosen_entries,
                                 .sinks = weights_.sinks,
                                 .score_scale = spec_.score_scale,
                                 .value_width = spec_.head_size},
                                attended);
    // The values were rotated as keys. Turning back leaves only their distance from the query.
    operations_.NormAndRotateTail(attended, {.head_size = spec_.head_size, .is_inverse = true},
                                  layer_.rotary_factors);
    return ProjectFromLatents(attended, compression.output_groups, compression.output_rank);
  }

 private:
  struct Parts {
    int count;
    int inputs;
    int outputs;
  };

  kernels::Rows RowsIn(float* buffer, int width) const { return {buffer, in_.count, width}; }
  kernels::Rows LowQueries() const { return RowsIn(space_.low_queries, spec_.latent->query_rank); }

  // Computes the queries, and caches the step's own rows.
  void ProjectAndCache(kernels::Rows queries, int normed_channels) {
    const kernels::Projection latents = {.weight = weights_.latent,
                                         .out = RowsIn(space_.keys, spec_.head_size)};
    const kernels::Projection to_queries = {.weight = weights_.query, .out = queries};
    if (spec_.latent->query_rank == 0) {
      device_.Project(in_, std::array{to_queries, latents});
    } else {
      const kernels::Rows low = RowsIn(space_.attended, spec_.latent->query_rank);
      device_.Project(
          in_, std::array{kernels::Projection{.weight = weights_.query_down, .out = low}, latents});
      device_.RmsNorm(low, weights_.query_down_norm, LowQueries());
      device_.Project(LowQueries(), std::array{to_queries});
    }
    operations_.NormAndRotateTail(
        latents.out, {spec_.head_size, normed_channels, weights_.latent_norm, layer_.pairing},
        layer_.rotary_factors);
    operations_.StoreLatents(latents.out, batch_, layer_.caches[Store::kRecent]);
  }

  // Multiplies each part of a row by its own matrix, as if the parts were experts. This overwrites
  // the workspace's queries and then its attended rows, so `to` may be in the first and `from` in
  // the second.
  void ProjectParts(kernels::Runs from, const kernels::Matrix* table, Parts parts,
                    kernels::Runs to) {
    const int rows = in_.count;
    const kernels::Rows inputs = {space_.queries, rows * parts.count, parts.inputs};
    const kernels::Rows outputs = {space_.attended, inputs.count, parts.outputs};
    const auto part_by_part = [&](kernels::Rows sorted) {
      return kernels::Runs{sorted.data, sorted.width, int64_t{rows} * sorted.width};
    };
    operations_.CopyRuns(from, {rows, parts.count, parts.inputs}, part_by_part(inputs));
    device_.ProjectGroups(inputs, table,
                          {.experts = parts.count, .offsets = space_.PartOffsets(rows)}, outputs);
    operations_.CopyRuns(part_by_part(outputs), {rows, parts.count, parts.outputs}, to);
  }

  kernels::Rows ProjectFromLatents(kernels::Rows attended, int part_count, int part_outputs) {
    const Parts parts = {part_count, attended.width / part_count, part_outputs};
    const kernels::Rows out = RowsIn(space_.queries, parts.count * parts.outputs);
    ProjectParts(HeadsOf(attended, parts.inputs), weights_.from_latent, parts,
                 HeadsOf(out, parts.outputs));
    return out;
  }

  void Compress(const CompressorWeights& weights, const CompressorStores& stores) {
    const kernels::Compressor compressor = {.entries = layer_.caches[stores.entries],
                                            .past_values = layer_.caches[stores.values],
                                            .past_gates = layer_.caches[stores.gates],
                                            .position_bias = weights.position_bias,
                                            .norm = weights.norm,
                                            .inverse_frequencies = layer_.inverse_frequencies,
                                            .rotary_pairs = rotary_size_ / 2};
    const kernels::Rows values = RowsIn(space_.values, weights.values.format.rows);
    const kernels::Rows gates = RowsIn(space_.keys, values.width);
    device_.Project(in_, std::array{kernels::Projection{.weight = weights.values, .out = values},
                                    kernels::Projection{.weight = weights.gates, .out = gates}});
    operations_.Compress(values, gates, batch_, compressor);
    operations_.StoreLatents(values, batch_, compressor.past_values);
    operations_.StoreLatents(gates, batch_, compressor.past_gates);
  }

  // The model scales all merits by one constant, which cannot change their order.
  const int32_t* SelectEntries(const model::IndexerSpec& indexer) {
    Compress(weights_.index_keys, kIndexStores);
    const kernels::EntrySearch search = {
        .queries = RowsIn(space_.attended, indexer.heads * indexer.head_size),
        .weights = RowsIn(space_.keys, indexer.heads),
        .keys = layer_.caches[Store::kIndexKeys],
        .count = indexer.chosen_entries};
    device_.Project(LowQueries(), std::array{kernels::Projection{.weight = weights_.index_query,
                                                                 .out = search.queries}});
    device_.Project(in_, std::array{kernels::Projection{.weight = weights_.index_weights,
                                                        .out = search.weights}});
    operations_.NormAndRotateTail(search.queries, {.head_size = indexer.head_size},
                                  layer_.rotary_factors);
    operations_.SelectEntries(search, batch_, space_.selected_entries);
    return space_.selected_entries;
  }

  const LatentLayer& layer_;
  const model::AttentionSpec& spec_;
  const LatentWeights& weights_;
  const int rotary_size_;
  const kernels::Rows in_;
  const kernels::SequenceBatch batch_;
  const Workspace& space_;
  kernels::Device& device_;
  kernels::LatentOperations& operations_;
};

}  // namespace

kernels::Rows QueueLatentAttention(const LatentLayer& layer, kernels::Rows in,
                                   kernels::SequenceBatch batch, const Workspace& space,
                                   kernels::Device& device) {
  LatentAttender attender(layer, in, batch, space, device);
  return std::visit([&](const auto& form) { return attender.Attend(form); },
                    layer.spec.latent->form);
}

AttentionWidths LatentAttentionWidths(const model::AttentionSpec& spec) {
  const int rank = spec.latent->query_rank;
  if (const model::ExpansionSpec* expansion = spec.expansion()) {
    const int rotary = spec.latent->rotary_size;
    const auto [key_size, value_size] = *expansion;
    return {.queries = spec.heads * std::max({spec.head_size, key_size, value_size}),
            .keys = spec.head_size,
            .values = spec.heads * (key_size + rotary),
            .attended = std::max(rank, spec.heads * std::max(spec.head_size - rotary, value_size)),
            .low_queries = rank,
            .parts = spec.heads};
  }
  const model::CompressionSpec& compression = *spec.compression();
  const model::IndexerSpec& indexer = compression.indexer;
  const int widest =
      std::max(spec.heads * spec.head_size, compression.output_groups * compression.output_rank);
  const int to_compress =
      compression.runs_per_entry() * std::max(spec.head_size, indexer.head_size);
  return {.queries = widest,
          .keys = std::max(to_compress, indexer.heads),
          .values = to_compress,
          .attended = std::max({widest, rank, indexer.heads * indexer.head_size}),
          .low_queries = rank,
          .selected_entries = indexer.chosen_entries,
          .parts = compression.output_groups};
}

}  // namespace conclave::worker
