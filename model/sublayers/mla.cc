#include "model/sublayers/mla.h"

#include <cmath>

#include "model/common/rope.h"
#include "model/common/size_limits.h"

namespace conclave::model {

std::vector<MlaSpec> MlaSpec::Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model) {
  constexpr std::string_view kRotary = "qk_rope_head_dim";
  if (config.Flag("attention_bias")) config.Refuse("attention_bias", "false");
  const FamilyDefaults& defaults = family.defaults;
  MlaSpec spec = {.heads = config.Integer("num_attention_heads", kHeads, defaults.heads),
                  .query_rank = config.IsNull("q_lora_rank")
                                    ? 0
                                    : config.Integer("q_lora_rank", kRanks, defaults.query_rank),
                  .latent_size = config.Integer("kv_lora_rank", kHeadSizes, 512),
                  .key_size = config.Integer("qk_nope_head_dim", kHeadSizes, defaults.key_size),
                  .value_size = config.Integer("v_head_dim", kHeadSizes, defaults.value_size),
                  .rope = kNoRope};
  if (family.latent_norms_follow_config) spec.norm_epsilon = model.norm_epsilon;
  if (spec.query_rank == 0 && family.indexer != IndexerKind::kNone) {
    config.Reject("q_lora_rank", "a rank, since the indexer reads the low-rank queries");
  }
  Rope rope = {.max_positions = ReadMaxPositions(family, config)};
  model.max_positions = rope.max_positions;
  if (defaults.rotary_size == 0) {
    config.Require(kRotary, "0");
  } else {
    spec.rotary_size =
        CheckRotarySize(config, kRotary, config.Integer(kRotary, kHeadSizes, defaults.rotary_size),
                        static_cast<int>(kHeadSizes.max));
    rope = ReadRope(family, config,
                    {kFullAttention, spec.rotary_size, rope.max_positions, /*scales_scores=*/true});
    if (!config.Flag("rope_interleave", true)) rope.spec.pairing = RotaryPairing::kHalves;
    spec.rope = AddRope(rope, model);
  }
  spec.score_scale = static_cast<float>(rope.score_gain / std::sqrt(spec.query_size()));
  std::vector<MlaSpec> specs;
  for (const TokenIndexerSpec& indexer :
       TokenIndexerSpec::Read(family, config, layers, spec.rotary_size, model)) {
    specs.emplace_back(spec).indexer = indexer;
  }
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
  indexer.Declare(model, query_rank, list);
}

std::vector<StoreSpec> MlaSpec::Stores(Encoding encoding) const {
  const LatentRowFormat row = {encoding, row_size(), rotary_size};
  std::vector<StoreSpec> stores = {{"latents", row.bytes(), row}};
  indexer.AddStores(encoding, stores);
  return stores;
}

}  // namespace conclave::model
