#include "worker/layers/latent_gqa.h"

#include <fmt/core.h>

namespace conclave::worker {

using kernels::HeadsOf;

LatentGqa::LatentGqa(const model::GqaSpec& spec, const LayerParts& parts)
    : spec_(spec),
      key_channels_(parts.Values<int32_t>("key_channels")),
      query_channels_(parts.Values<int32_t>("query_channels")),
      indexer_(spec.indexer, spec.rope, parts) {
  for (int head = 0; head < spec.kv_heads; ++head) {
    caches_.push_back(parts.Store(fmt::format("kv_{}", head)));
  }
}

void LatentGqa::Attend(const PassContext& pass, Rows in, const kernels::GqaInputs& heads,
                       Rows out) const {
  const auto prepare = [&](Rows rows, kernels::Norm norm) {
    // The few channels that turn are then rotated once they are gathered.
    if (spec_.values_are_keys) {
      return pass.device.gates().NormAndGate(rows, {.head_size = spec_.head_size, .norm = norm},
                                             rows);
    }
    pass.device.NormAndRotate(rows, spec_.head_size, norm, heads.factors, heads.pairing);
  };
  prepare(heads.queries, heads.query_norm);
  prepare(heads.keys, heads.key_norm);
  const int32_t* selected = indexer_.Select(pass, in, in);
  for (int kv_head = 0; kv_head < spec_.kv_heads; ++kv_head) {
    AttendWithKvHead(pass, heads, kv_head, selected, out);
  }
}

void LatentGqa::AttendWithKvHead(const PassContext& pass, const kernels::GqaInputs& heads,
                                 int kv_head, const int32_t* selected, Rows out) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::LatentOperations& operations = pass.device.latent();
  const int size = spec_.head_size;
  const int width = spec_.latent_row_size();
  const int group = spec_.heads / spec_.kv_heads;
  const kernels::TailRotation rotation = {.head_size = width, .pairing = heads.pairing};
  const kernels::LatentInputs inputs = {
      .latents = pass.Activations("a KV head's rows", width),
      .latent_rotation = rotation,
      .queries = pass.Activations("a KV head's queries", group * width),
      .query_rotation = rotation,
      .factors = spec_.values_are_keys ? heads.factors : Rows{}};
  operations.CopyRuns(HeadsOf(heads.values, size, kv_head * size), {pass.rows, 1, size},
                      HeadsOf(inputs.latents, width));
  pass.device.gates().GatherChannels(HeadsOf(heads.keys, size, kv_head * size),
                                     {pass.rows, 1, width - size}, {key_channels_},
                                     HeadsOf(inputs.latents, width, size));
  // Where a key is its value times the norm's weight, the query takes that weight instead.
  pass.device.gates().GatherChannels(
      HeadsOf(heads.queries, size, kv_head * group * size), {pass.rows, group, width},
      {query_channels_, heads.key_norm.weight, spec_.values_are_keys ? size : 0},
      HeadsOf(inputs.queries, width));
  operations.RotateAndStoreLatents(inputs, pass.batch, caches_[kv_head]);

  const Rows attended = pass.Activations("a KV head's attended values", group * size);
  operations.AttendToLatents(inputs.queries, pass.batch,
                             {.recent = caches_[kv_head],
                              .selected = selected,
                              .selected_per_row = spec_.indexer.chosen_pools,
                              .score_scale = spec_.score_scale,
                              .value_width = size,
                              .pool = spec_.indexer.pool},
                             attended);
  operations.CopyRuns(HeadsOf(attended, 0), {pass.rows, 1, attended.width},
                      HeadsOf(out, 0, kv_head * attended.width));
}

void LatentGqa::AddShapes(kernels::SelfCheckShapes& shapes) const {
  shapes.has_gates = true;
  indexer_.AddShapes({.heads = spec_.heads / spec_.kv_heads,
                      .width = spec_.latent_row_size(),
                      .rotary_size = spec_.values_are_keys ? 2 * spec_.turned_pairs : 0,
                      .value_width = spec_.head_size},
                     shapes);
}

}  // namespace conclave::worker
