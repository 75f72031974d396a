// DeepSeek V4's attention: a sliding window, and beyond it compressed entries (CSA and HCA).
#include <array>

#include "worker/layers/compressed_entries.h"
#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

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
        entries_(spec, parts),
        output_groups_{parts.Table("o_groups"), spec.output_groups,
                       spec.heads * spec.head_size / spec.output_groups, spec.output_rank},
        output_(parts.Projection("o")),
        recent_(parts.Store("recent")) {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    const Rows attended = pass.Activations("attended values", spec_.heads * spec_.head_size);
    Attend(pass, in, attended);
    // The values were rotated as keys. Turning back leaves only their distance from the query.
    pass.device.latent().NormAndRotateTail(
        attended, {.head_size = spec_.head_size, .is_inverse = true}, pass.Factors(spec_.rope));
    const Rows low = pass.Activations("low-rank outputs", spec_.output_groups * spec_.output_rank);
    pass.device.latent().ProjectHeads(attended, output_groups_, low);
    out.Add(low, output_);
    return absl::OkStatus();
  }

  void StoreContext(const PassContext& pass, Rows context) const override {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    const Rows latents = pass.Activations("latents", spec_.head_size);
    pass.device.Project(context, std::array{latent_.To(latents)});
    pass.device.latent().RotateAndStoreLatents(InputsOf(pass, latents, {}), pass.batch, recent_);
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
                                       .chosen_entries = spec_.indexer.chosen_entries,
                                       .candidate_rows = spec_.sharing.block_entries,
                                       .is_microscaled = spec_.is_microscaled,
                                       .has_own_rows = spec_.block_rows > 0});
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

    const kernels::LatentInputs inputs = InputsOf(pass, latents, queries);
    kernels::LatentAttention attention = {.recent = recent_,
                                          .window = spec_.window,
                                          .sinks = sinks_,
                                          .score_scale = spec_.score_scale,
                                          .value_width = spec_.head_size};
    if (spec_.block_rows > 0) return AttendInBlocks(pass, inputs, attention, attended);
    device.latent().RotateAndStoreLatents(inputs, pass.batch, recent_);
    entries_.Queue(pass, in, normed_low, attention);
    device.latent().AttendToLatents(queries, pass.batch, attention, attended);
  }

  kernels::LatentInputs InputsOf(const PassContext& pass, Rows latents, Rows queries) const {
    const int size = spec_.head_size;
    return {.latents = latents,
            .latent_rotation = {size, size, latent_norm_},
            .queries = queries,
            .query_rotation = {size,
                               spec_.norms_query_heads ? size : 0,
                               {nullptr, latent_norm_.epsilon}},
            .factors = pass.Factors(spec_.rope)};
  }

  // All the rows of a block see the same keys. So they attend as one row with that many times the
  // heads, which reads each key once.
  void AttendInBlocks(const PassContext& pass, const kernels::LatentInputs& inputs,
                      kernels::LatentAttention attention, Rows attended) const {
    kernels::LatentOperations& operations = pass.device.latent();
    const int rows = spec_.block_rows;
    operations.NormAndRotateTail(inputs.latents, inputs.latent_rotation, inputs.factors);
    operations.NormAndRotateTail(inputs.queries, inputs.query_rotation, inputs.factors);
    // No format is wider than float32, and a dry run does not know which it is.
    const size_t most_bytes = LatentRowFormat{Encoding::kFloat32, spec_.head_size + 16}.bytes();
    auto* own = pass.scratch.Take<std::byte>("the latents of blocks", pass.rows * most_bytes);
    operations.EncodeLatents(inputs.latents, recent_.format, own);
    auto* sinks = pass.scratch.Take<float>("the sinks of a block", size_t{1} * rows * spec_.heads);
    operations.CopyRuns({const_cast<float*>(sinks_)}, {rows, 1, spec_.heads}, {sinks, spec_.heads});
    attention.sinks = sinks;
    attention.own = own;
    attention.own_per_row = rows;

    // Padding that fills no block keeps finite values.
    const int whole = pass.rows / rows * rows;
    const Rows rest = attended.slice(whole, pass.rows - whole);
    Clear(pass.device, rest);
    operations.AttendToLatents(inputs.queries.reshaped(rows * attended.width), pass.batch,
                               attention, attended.reshaped(rows * attended.width));
  }

  const model::CompressedAttentionSpec spec_;
  const Linear query_down_;
  const kernels::Norm query_down_norm_;
  const Linear query_;
  const Linear latent_;
  const kernels::Norm latent_norm_;
  const float* const sinks_;
  const CompressedEntries entries_;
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
