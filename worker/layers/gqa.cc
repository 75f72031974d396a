// Grouped-query attention (GQA), over a paged KV cache.
#include <optional>
#include <utility>
#include <vector>

#include "worker/layers/latent_gqa.h"
#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

class Gqa final : public Sublayer {
 public:
  Gqa(const model::GqaSpec& spec, const LayerParts& parts)
      : spec_(spec),
        pairing_(parts.model.ropes[spec.rope].pairing),
        query_(parts.Projection("q")),
        key_(parts.Projection("k")),
        value_(parts.Projection("v")),
        output_(parts.Projection("o")),
        query_norm_(parts.Norm("q_norm")),
        key_norm_(parts.Norm("k_norm")),
        gates_(parts.Projection("q_gates")),
        sinks_(parts.Values("sinks")) {
    if (spec.has_latent_rows()) latent_.emplace(spec, parts);
    const kernels::LatentCache store = parts.Store("kv");
    cache_ = {.pages = store.pages,
              .page_table = store.page_table,
              .encoding = parts.cache.encoding(),
              .page_tokens = store.page_rows,
              .kv_heads = spec.kv_heads,
              .head_size = spec.head_size};
  }

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    kernels::Device& device = pass.device;
    kernels::GqaInputs heads = {
        .queries = pass.Activations("queries", spec_.heads * spec_.head_size),
        .query_norm = query_norm_,
        .keys = pass.Activations("keys", spec_.kv_heads * spec_.head_size),
        .key_norm = key_norm_,
        .values = pass.Activations("values", spec_.kv_heads * spec_.head_size),
        .factors = pass.rotary_factors[spec_.rope],
        .pairing = pairing_};
    std::vector projections = {query_.To(heads.queries), key_.To(heads.keys)};
    if (!spec_.values_are_keys) projections.push_back(value_.To(heads.values));
    Rows gates;
    if (spec_.is_gated) {
      gates = pass.Activations("the gates of the attended values", heads.queries.width);
      projections.push_back(gates_.To(gates));
    }
    device.Project(in, projections);
    if (spec_.norms_values) {
      device.gates().NormAndGate(
          spec_.values_are_keys ? heads.keys : heads.values,
          {.head_size = spec_.head_size, .norm = {nullptr, key_norm_.epsilon}}, heads.values);
    }
    if (spec_.qk_norm == model::QkNorm::kAcrossHeads) {
      heads.queries = Normed(pass, heads.queries, std::exchange(heads.query_norm, {}));
      heads.keys = Normed(pass, heads.keys, std::exchange(heads.key_norm, {}));
    }

    const Rows attended = pass.Activations("attended values", heads.queries.width);
    if (latent_) {
      latent_->Attend(pass, in, heads, attended);
    } else {
      device.RotateAndStore(heads, pass.batch, cache_);
      device.Attend(heads.queries, pass.batch, cache_,
                    {spec_.score_scale, spec_.window, pass.chunks, sinks_}, attended);
    }
    if (spec_.is_gated) {
      device.gates().NormAndGate(
          attended,
          {.head_size = spec_.head_size, .kind = kernels::HeadNorm::Kind::kNone, .gates = gates},
          attended);
    }
    out.Add(attended, output_);
    return absl::OkStatus();
  }

  void AddShapes(kernels::SelfCheckShapes& shapes) const override {
    shapes.has_gates |= spec_.is_gated || spec_.norms_values;
    if (latent_) return latent_->AddShapes(shapes);
    shapes.attention.push_back(
        {spec_.heads, spec_.kv_heads, spec_.head_size, spec_.window, spec_.has_sinks});
  }

 private:
  static Rows Normed(const PassContext& pass, Rows heads, kernels::Norm norm) {
    const Rows normed = pass.Activations("normed queries or keys", heads.width);
    pass.device.RmsNorm(heads, norm, normed);
    return normed;
  }

  const model::GqaSpec spec_;
  const RotaryPairing pairing_;
  const Linear query_;
  const Linear key_;
  const Linear value_;
  const Linear output_;
  const kernels::Norm query_norm_;
  const kernels::Norm key_norm_;
  const Linear gates_;
  const float* const sinks_;
  kernels::PagedCache cache_;
  std::optional<LatentGqa> latent_;  // in its place
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::GqaSpec& spec, const LayerParts& parts) {
  return std::make_unique<Gqa>(spec, parts);
}

}  // namespace conclave::worker
