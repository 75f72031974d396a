#include "model/sublayers/mla.h"

#include <cmath>

#include "model/common/rope.h"
#include "model/common/size_limits.h"

namespace conclave::model {

std::vector<MlaSpec> MlaSpec::Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model) {
  constexpr std::string_view kRotary = "qk_rope_head_dim";
  if (config.Flag("attention_bias")) config.Refuse("attention_bias", "false");
  MlaSpec spec = {
      .heads = config.Integer("num_attention_heads", kHeads, family.defaults.heads),
      .query_rank = config.IsNull("q_lora_rank") ? 0 : config.Integer("q_lora_rank", kRanks, 1536),
      .latent_size = config.Integer("kv_lora_rank", kHeadSizes, 512),
      .rotary_size = CheckRotarySize(config, kRotary, config.Integer(kRotary, kHeadSizes, 64),
                                     static_cast<int>(kHeadSizes.max)),
      .key_size = config.Integer("qk_nope_head_dim", kHeadSizes, 128),
      .value_size = config.Integer("v_head_dim", kHeadSizes, 128)};
  Rope rope = ReadRope(family, config,
                       {.layer_type = kFullAttention,
                        .head_size = spec.rotary_size,
                        .max_positions = ReadMaxPositions(family, config),
                        .scales_scores = true});
  if (!config.Flag("rope_interleave", true)) rope.spec.pairing = RotaryPairing::kHalves;
  spec.score_scale = static_cast<float>(rope.score_gain / std::sqrt(spec.query_size()));
  spec.rope = AddRope(rope, model);
  std::vector<MlaSpec> specs(layers, spec);
  return specs;
}

void MlaSpec::Declare(const ModelBasics& model, TensorList& list) const {
  const int hidden = model.hidden_size;
  if (query_rank == 0) {
    list.Matrix("q", heads * query_size(), hidden, {"self_attn.q_proj"});
  } else {
    list.Matrix("q_down", query_rank, hidden, {"self_attn.q_a_proj"});
    list.Norm("q_down_norm", query_rank, {"self_attn.q_a_layernorm"});
    list.Matrix("q", heads * query_size(), query_rank, {"self_attn.q_b_proj"});
  }
  list.Matrix("latent", row_size(), hidden, {"self_attn.kv_a_proj_with_mqa"});
  list.Norm("latent_norm", latent_size, {"self_attn.kv_a_layernorm"});
  // Each head's rows are its keys and then its values. The keys' transpose takes a query to the
  // latent.
  const int stride = key_size + value_size;
  list.Matrix("latent_up", heads * stride, latent_size, {"self_attn.kv_b_proj"}).cuts = {
      {"to_latent", {heads, 0, key_size, stride}, /*transposed=*/true},
      {"from_latent", {heads, key_size, value_size, stride}}};
  list.Matrix("o", hidden, heads * value_size, {"self_attn.o_proj"});
}

std::vector<StoreSpec> MlaSpec::Stores(Encoding encoding) const {
  const LatentRowFormat row = {encoding, row_size(), rotary_size};
  return {{"latents", row.bytes(), row}};
}

}  // namespace conclave::model
