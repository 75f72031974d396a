// Multi-head latent attention (MLA), dense or sparse.
#include <array>

#include "worker/layers/sublayer.h"
#include "worker/layers/token_indexer.h"

namespace conclave::worker {
namespace {

class Mla final : public Sublayer {
 public:
  Mla(const model::MlaSpec& spec, const LayerParts& parts)
      : spec_(spec),
        pairing_(spec.rope == model::kNoRope ? RotaryPairing::kHalves
                                             : parts.model.ropes[spec.rope].pairing),
        query_down_(parts.Projection("q_down")),
        query_down_norm_{parts.Values("q_down_norm"), spec.norm_epsilon},
        query_(parts.Projection("q")),
        latent_(parts.Projection("latent")),
        latent_norm_{parts.Values("latent_norm"), spec.norm_epsilon},
        to_latent_{parts.Table("to_latent"), spec.heads, spec.key_size, spec.latent_size},
        from_latent_{parts.Table("from_latent"), spec.heads, spec.latent_size, spec.value_size},
        output_(parts.Projection("o")),
        cache_(parts.Store("latents")),
        indexer_(spec.indexer, spec.rope, parts) {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    const Rows values = pass.Activations("attended values", spec_.heads * spec_.value_size);
    kernels::MlaAttention mla = {.cache = cache_,
                                 .to_latent = to_latent_,
                                 .from_latent = from_latent_,
                                 .score_scale = spec_.score_scale,
                                 .chunks = pass.chunks,
                                 .selected_per_row = spec_.indexer.chosen_pools,
                                 .pool = spec_.indexer.pool};
    ProjectInputs(pass, in, mla);
    mla.working = pass.Activations("absorbed queries and attended latents", mla.working_width());
    pass.device.latent().AttendMla(mla, pass.batch, values);
    out.Add(values, output_);
    return absl::OkStatus();
  }

  void AddShapes(kernels::SelfCheckShapes& shapes) const override {
    indexer_.AddShapes({.heads = spec_.heads,
                        .width = spec_.row_size(),
                        .rotary_size = spec_.rotary_size,
                        .value_width = spec_.latent_size},
                       shapes);
  }

 private:
  void ProjectInputs(const PassContext& pass, Rows in, kernels::MlaAttention& mla) const {
    kernels::Device& device = pass.device;
    const Rows queries = pass.Activations("queries", spec_.heads * spec_.query_size());
    const Rows latents = pass.Activations("latents", spec_.row_size());
    if (spec_.query_rank == 0) {
      device.Project(in, std::array{query_.To(queries), latent_.To(latents)});
    } else {
      const kernels::ScratchStack::Scope scope(pass.scratch);
      const Rows low = pass.Activations("low-rank queries", spec_.query_rank);
      const Rows normed = pass.Activations("normed low-rank queries", spec_.query_rank);
      device.Project(in, std::array{query_down_.To(low), latent_.To(latents)});
      device.RmsNorm(low, query_down_norm_, normed);
      device.Project(normed, std::array{query_.To(queries)});
      mla.selected = indexer_.Select(pass, in, normed);
    }
    mla.inputs = {.latents = latents,
                  .latent_rotation = {spec_.row_size(), spec_.latent_size, latent_norm_, pairing_},
                  .queries = queries,
                  .query_rotation = {.head_size = spec_.query_size(), .pairing = pairing_},
                  .factors = pass.Factors(spec_.rope)};
  }

  const model::MlaSpec spec_;
  const RotaryPairing pairing_;
  const Linear query_down_;
  const kernels::Norm query_down_norm_;
  const Linear query_;
  const Linear latent_;
  const kernels::Norm latent_norm_;
  const kernels::HeadMatrices to_latent_;
  const kernels::HeadMatrices from_latent_;
  const Linear output_;
  const kernels::LatentCache cache_;
  const TokenIndexer indexer_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::MlaSpec& spec, const LayerParts& parts) {
  return std::make_unique<Mla>(spec, parts);
}

}  // namespace conclave::worker
