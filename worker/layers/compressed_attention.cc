// DeepSeek V4's attention: a sliding window, and beyond it compressed entries (CSA and HCA).
#include <array>
#include <string>

#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

// Turns runs of tokens into entries in the cache.
class EntryCompressor {
 public:
  EntryCompressor(const std::string& role, const model::CompressedAttentionSpec& spec,
                  const LayerParts& parts)
      : values_(parts.Projection(role + "_values")),
        gates_(parts.Projection(role + "_gates")),
        compressor_{.entries = parts.Store(role),
                    .past_values = parts.Store(role + "_values"),
                    .past_gates = parts.Store(role + "_gates"),
                    .position_bias = parts.Values(role + "_position_bias"),
                    .norm = parts.Norm(role + "_norm"),
                    .inverse_frequencies = parts.weights.inverse_frequencies(spec.rope),
                    .rotary_pairs = spec.rotary_size / 2} {}

  const kernels::LatentCache& entries() const { return compressor_.entries; }

  void Queue(const PassContext& pass, Rows in) const {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    const Rows values = pass.Floats("values to compress", values_.weight.format.rows);
    const Rows gates = pass.Floats("gates to compress", values.width);
    pass.device.Project(in, std::array{values_.To(values), gates_.To(gates)});
    kernels::LatentOperations& operations = pass.device.latent();
    operations.Compress(values, gates, pass.batch, compressor_);
    operations.StoreLatents(values, pass.batch, compressor_.past_values);
    operations.StoreLatents(gates, pass.batch, compressor_.past_gates);
  }

 private:
  const Linear values_;
  const Linear gates_;
  const kernels::Compressor compressor_;
};

class CompressedAttention final : public Sublayer {
 public:
  CompressedAttention(const model::CompressedAttentionSpec& spec, const LayerParts& parts)
      : spec_(spec),
        query_down_(parts.Projection("q_down")),
        query_down_norm_(parts.Norm("q_down_norm")),
        query_(parts.Projection("q")),
        latent_(parts.Projection("latent")),
        latent_norm_(parts.Norm("latent_norm")),
        sinks_(parts.Values("sinks")),
        entries_("entries", spec, parts),
        index_keys_("index", spec, parts),
        index_query_(parts.Projection("index_q")),
        index_weights_(parts.Projection("index_weights")),
        output_groups_{parts.Table("o_groups"), spec.output_groups,
                       spec.heads * spec.head_size / spec.output_groups, spec.output_rank},
        output_(parts.Projection("o")),
        recent_(parts.Store("recent")) {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    const Rows attended = pass.Activations("attended values", spec_.heads * spec_.head_size);
    Attend(pass, in, attended);
    // The values were rotated as keys. Turning back leaves only their distance from the query.
    pass.device.latent().NormAndRotateTail(attended,
                                           {.head_size = spec_.head_size, .is_inverse = true},
                                           pass.rotary_factors[spec_.rope]);
    const Rows low = pass.Activations("low-rank outputs", spec_.output_groups * spec_.output_rank);
    pass.device.latent().ProjectHeads(attended, output_groups_, low);
    out.Add(low, output_);
    return absl::OkStatus();
  }

  void AddShapes(kernels::SelfCheckShapes& shapes) const override {
    shapes.latent_attention.push_back({.heads = spec_.heads,
                                       .width = spec_.head_size,
                                       .rotary_size = spec_.rotary_size,
                                       .value_width = spec_.head_size,
                                       .window = spec_.window,
                                       .has_sinks = true,
                                       .ratio = spec_.ratio,
                                       .runs_per_entry = spec_.runs_per_entry(),
                                       .index_heads = spec_.indexer.heads,
                                       .index_width = spec_.indexer.head_size,
                                       .chosen_entries = spec_.indexer.chosen_entries});
  }

 private:
  void Attend(const PassContext& pass, Rows in, Rows attended) const {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    kernels::Device& device = pass.device;
    const Rows low = pass.Activations("low-rank queries", spec_.query_rank);
    const Rows normed_low = pass.Activations("normed low-rank queries", spec_.query_rank);
    const Rows latents = pass.Activations("latents", spec_.head_size);
    const Rows queries = pass.Activations("queries", attended.width);
    device.Project(in, std::array{query_down_.To(low), latent_.To(latents)});
    device.RmsNorm(low, query_down_norm_, normed_low);
    device.Project(normed_low, std::array{query_.To(queries)});

    kernels::LatentOperations& operations = device.latent();
    const kernels::Norm weightless = {.epsilon = latent_norm_.epsilon};
    operations.RotateAndStoreLatents(
        {.latents = latents,
         .latent_rotation = {spec_.head_size, spec_.head_size, latent_norm_},
         .queries = queries,
         .query_rotation = {spec_.head_size, spec_.head_size, weightless},
         .factors = pass.rotary_factors[spec_.rope]},
        pass.batch, recent_);

    if (spec_.ratio > 0) entries_.Queue(pass, in);
    const int32_t* selected = spec_.has_indexer() ? SelectEntries(pass, in, normed_low) : nullptr;
    operations.AttendToLatents(queries, pass.batch,
                               {.recent = recent_,
                                .window = spec_.window,
                                .compressed = entries_.entries(),
                                .selected = selected,
                                .selected_per_row = spec_.indexer.chosen_entries,
                                .sinks = sinks_,
                                .score_scale = spec_.score_scale,
                                .value_width = spec_.head_size},
                               attended);
  }

  // The model multiplies the indexer's scores by one constant, which cannot change their order.
  const int32_t* SelectEntries(const PassContext& pass, Rows in, Rows low_queries) const {
    const model::IndexerSpec& indexer = spec_.indexer;
    index_keys_.Queue(pass, in);
    const kernels::EntrySearch search = {
        .queries = pass.Activations("the indexer's queries", indexer.heads * indexer.head_size),
        .weights = pass.Floats("the weights of the indexer's heads", indexer.heads),
        .keys = index_keys_.entries(),
        .count = indexer.chosen_entries};
    pass.device.Project(low_queries, std::array{index_query_.To(search.queries)});
    pass.device.Project(in, std::array{index_weights_.To(search.weights)});
    pass.device.latent().NormAndRotateTail(search.queries, {.head_size = indexer.head_size},
                                           pass.rotary_factors[spec_.rope]);
    auto* selected = pass.scratch.Take<int32_t>("selected entries",
                                                static_cast<size_t>(pass.rows) * search.count);
    pass.device.latent().SelectEntries(search, pass.batch, selected);
    return selected;
  }

  const model::CompressedAttentionSpec spec_;
  const Linear query_down_;
  const kernels::Norm query_down_norm_;
  const Linear query_;
  const Linear latent_;
  const kernels::Norm latent_norm_;
  const float* const sinks_;
  const EntryCompressor entries_;
  const EntryCompressor index_keys_;
  const Linear index_query_;
  const Linear index_weights_;
  const kernels::HeadMatrices output_groups_;
  const Linear output_;
  const kernels::LatentCache recent_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::CompressedAttentionSpec& spec,
                                       const LayerParts& parts) {
  return std::make_unique<CompressedAttention>(spec, parts);
}

}  // namespace conclave::worker
