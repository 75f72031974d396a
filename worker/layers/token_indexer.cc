#include "worker/layers/token_indexer.h"

#include <array>
#include <vector>

namespace conclave::worker {

using model::IndexerKind;

TokenIndexer::TokenIndexer(const model::TokenIndexerSpec& spec, int rope, const LayerParts& parts)
    : spec_(spec),
      rope_(rope),
      query_(parts.Projection("index_q")),
      query_norm_(parts.Norm("index_q_norm")),
      key_(parts.Projection("index_k")),
      key_norm_{.head_size = spec.head_size,
                .kind = kernels::HeadNorm::Kind::kLayer,
                .norm = {parts.Values("index_k_norm"), model::TokenIndexerSpec::kNormEpsilon},
                .bias = parts.Values("index_k_norm_bias")},
      weights_(parts.Projection("index_weights")),
      gates_(parts.Projection("index_gates")),
      compressor_{.entries = parts.Store("index"),
                  .past_values = parts.Store("index_values"),
                  .past_gates = parts.Store("index_gates"),
                  .position_bias = parts.Values("index_position_bias")} {
  if (spec.kind != IndexerKind::kPooledQwen) return;
  compressor_.norm = parts.Norm("index_k_norm");
  compressor_.inverse_frequencies = parts.weights.inverse_frequencies(rope);
  compressor_.rotary_pairs = static_cast<int>(parts.model.ropes[rope].inverse_frequencies.size());
  compressor_.pooling = Pooling::kMean;
  compressor_.rotates_start = true;
}

// The models multiply the scores by constants, which cannot change their order.
const int32_t* TokenIndexer::Select(const PassContext& pass, Rows in, Rows query_inputs) const {
  if (!spec_.is_sparse()) return nullptr;
  if (spec_.reuses_choice) return pass.handover.entries;
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::LatentOperations& operations = pass.device.latent();
  const auto floats_for = [&](const Linear& linear, std::string_view name) {
    return linear.weight.data != nullptr ? pass.Floats(name, linear.weight.format.rows) : Rows{};
  };
  const Rows keys = floats_for(key_, "the indexer's keys");
  const Rows gates = floats_for(gates_, "the gates of the indexer's keys");
  const kernels::EntrySearch search = {
      .queries = pass.Activations("the indexer's queries", spec_.heads * spec_.head_size),
      .weights = floats_for(weights_, "the weights of the indexer's heads"),
      .keys = compressor_.entries,
      .count = spec_.chosen_pools};
  ProjectKeys(pass, in, keys, gates, search.weights);
  if (spec_.kind == IndexerKind::kDeepseek || spec_.kind == IndexerKind::kGlm) {
    operations.StoreLatents(keys, pass.batch, search.keys);
  } else {
    operations.Compress(keys, gates, pass.batch, compressor_);
  }
  if (spec_.pool > 1) {
    operations.StoreLatents(keys, pass.batch, compressor_.past_values);
    if (gates.width > 0) operations.StoreLatents(gates, pass.batch, compressor_.past_gates);
  }

  pass.device.Project(query_inputs, std::array{query_.To(search.queries)});
  if (rope_ != model::kNoRope) {
    pass.device.NormAndRotate(search.queries, spec_.head_size, query_norm_, pass.Factors(rope_),
                              spec_.pairing);
  }
  operations.SelectEntries(search, pass.batch, pass.handover.entries);
  return pass.handover.entries;
}

void TokenIndexer::ProjectKeys(const PassContext& pass, Rows in, Rows keys, Rows gates,
                               Rows weights) const {
  std::vector projections = {key_.To(keys)};
  if (gates.width > 0) projections.push_back(gates_.To(gates));
  if (weights.width > 0) projections.push_back(weights_.To(weights));
  pass.device.Project(in, projections);
  if (spec_.kind == IndexerKind::kPooledQwen) return;
  pass.device.gates().NormAndGate(keys, key_norm_, keys);
  if (rope_ == model::kNoRope) return;
  pass.device.NormAndRotate(keys, spec_.head_size, {}, pass.Factors(rope_), spec_.pairing);
}

void TokenIndexer::AddShapes(kernels::LatentGeometry geometry,
                             kernels::SelfCheckShapes& shapes) const {
  if (spec_.is_sparse()) {
    geometry.ratio = spec_.pool > 1 ? spec_.pool : 0;
    geometry.index_heads = spec_.heads;
    geometry.index_width = spec_.head_size;
    geometry.chosen_entries = spec_.chosen_pools;
    geometry.pool = spec_.pool;
    shapes.has_gates = true;
  }
  shapes.latent_attention.push_back(geometry);
}

}  // namespace conclave::worker
