#include "worker/layers/compressed_entries.h"

#include <array>

namespace conclave::worker {

CompressedEntries::Compressor::Compressor(const std::string& role,
                                          const model::CompressedAttentionSpec& spec,
                                          const LayerParts& parts)
    : values_(parts.Projection(role + "_values")),
      gates_(parts.Projection(role + "_gates")),
      compressor_{.entries = parts.cache.Find(
                      spec.shares_entries() ? spec.sharing.source_layer : parts.layer, role),
                  .past_values = parts.Store(role + "_values"),
                  .past_gates = parts.Store(role + "_gates"),
                  .position_bias = parts.Values(role + "_position_bias"),
                  .norm = parts.Norm(role + "_norm"),
                  .inverse_frequencies = parts.weights.inverse_frequencies(spec.rope),
                  .rotary_pairs = spec.rotary_size / 2,
                  .pooling = gates_.weight.data != nullptr ? Pooling::kSoftmax : Pooling::kLast} {}

void CompressedEntries::Compressor::Queue(const PassContext& pass, Rows in, Rows unrotated) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::LatentOperations& operations = pass.device.latent();
  kernels::Compressor compressor = compressor_;
  compressor.unrotated = unrotated;
  const Rows values = pass.Floats("values to compress", values_.weight.format.rows);
  if (compressor.pooling == Pooling::kLast) {
    pass.device.Project(in, std::array{values_.To(values)});
    return operations.Compress(values, {}, pass.batch, compressor);
  }
  const Rows gates = pass.Floats("gates to compress", values.width);
  pass.device.Project(in, std::array{values_.To(values), gates_.To(gates)});
  operations.Compress(values, gates, pass.batch, compressor);
  operations.StoreLatents(values, pass.batch, compressor.past_values);
  operations.StoreLatents(gates, pass.batch, compressor.past_gates);
}

CompressedEntries::CompressedEntries(const model::CompressedAttentionSpec& spec,
                                     const LayerParts& parts)
    : spec_(spec),
      candidate_blocks_(parts.model.shared_choices.candidate_blocks),
      entries_("entries", spec, parts),
      index_keys_("index", spec, parts),
      index_query_(parts.Projection("index_q")),
      index_weights_(parts.Projection("index_weights")) {}

void CompressedEntries::Queue(const PassContext& pass, Rows in, Rows low_queries,
                              kernels::LatentAttention& attention) const {
  if (spec_.ratio == 0) return;
  MakeEntries(pass, in);
  attention.compressed = entries_.cache();
  attention.selected_per_row = spec_.indexer.chosen_entries;
  if (spec_.shares_entries()) attention.selected = pass.handover.entries;
  if (spec_.has_indexer()) attention.selected = Select(pass, in, low_queries);
}

void CompressedEntries::MakeEntries(const PassContext& pass, Rows in) const {
  if (!spec_.shares_entries()) {
    entries_.Queue(pass, in);
    if (spec_.has_indexer()) index_keys_.Queue(pass, in);
  } else if (spec_.sharing.is_source) {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    const Rows unrotated = pass.Activations("entries before RoPE", spec_.head_size);
    entries_.Queue(pass, in, unrotated);
    index_keys_.Queue(pass, unrotated);
  }
}

// The model multiplies the indexer's scores by one constant, which cannot change their order.
const int32_t* CompressedEntries::Select(const PassContext& pass, Rows in, Rows low_queries) const {
  const model::IndexerSpec& indexer = spec_.indexer;
  kernels::LatentOperations& operations = pass.device.latent();
  kernels::EntrySearch search = {
      .queries = pass.Activations("the indexer's queries", indexer.heads * indexer.head_size),
      .weights = pass.Floats("the weights of the indexer's heads", indexer.heads),
      .keys = index_keys_.cache(),
      .count = indexer.chosen_entries};
  pass.device.Project(low_queries, std::array{index_query_.To(search.queries)});
  pass.device.Project(in, std::array{index_weights_.To(search.weights)});
  operations.NormAndRotateTail(search.queries, {.head_size = indexer.head_size},
                               pass.Factors(spec_.rope));
  if (spec_.sharing.block_entries > 0) search.block_rows = spec_.sharing.block_entries;
  if (spec_.sharing.ranks_blocks) {
    kernels::EntrySearch among_blocks = search;
    among_blocks.count = candidate_blocks_;
    among_blocks.ranks_blocks = true;
    operations.SelectEntries(among_blocks, pass.batch, pass.handover.candidate_blocks);
  }
  if (spec_.sharing.searches_blocks) {
    search.candidates = pass.handover.candidate_blocks;
    search.candidates_per_row = candidate_blocks_;
  }
  int32_t* selected = spec_.shares_entries()
                          ? pass.handover.entries
                          : pass.scratch.Take<int32_t>(
                                "selected entries", static_cast<size_t>(pass.rows) * search.count);
  operations.SelectEntries(search, pass.batch, selected);
  return selected;
}

}  // namespace conclave::worker
