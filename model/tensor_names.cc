#include "model/tensor_names.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/status.h"

namespace conclave::model {
namespace {

struct Naming {
  Role role;
  std::array<std::string_view, 3> spellings;
};

constexpr auto kUsualNames = std::to_array<Naming>({
    {Role::kEmbedding, {"embed_tokens"}},
    {Role::kFinalNorm, {"norm"}},
    {Role::kHead, {"lm_head"}},
    {Role::kQuery, {"self_attn.q_proj"}},
    {Role::kKey, {"self_attn.k_proj"}},
    {Role::kValue, {"self_attn.v_proj"}},
    {Role::kOutput, {"self_attn.o_proj"}},
    {Role::kQueryBias, {"self_attn.q_proj.bias"}},
    {Role::kKeyBias, {"self_attn.k_proj.bias"}},
    {Role::kValueBias, {"self_attn.v_proj.bias"}},
    {Role::kOutputBias, {"self_attn.o_proj.bias"}},
    {Role::kQueryNorm, {"self_attn.q_norm"}},
    {Role::kKeyNorm, {"self_attn.k_norm"}},
    {Role::kRouterBias, {"mlp.gate.e_score_correction_bias"}},
    {Role::kQueryDown, {"self_attn.q_a_proj"}},
    {Role::kQueryDownNorm, {"self_attn.q_a_layernorm"}},
    {Role::kQueryUp, {"self_attn.q_b_proj"}},
    {Role::kLatent, {"self_attn.kv_a_proj_with_mqa"}},
    {Role::kLatentNorm, {"self_attn.kv_a_layernorm"}},
    {Role::kLatentUp, {"self_attn.kv_b_proj"}},
    {Role::kBlockTokenNorm, {"enorm"}},
    {Role::kBlockStateNorm, {"hnorm"}},
    {Role::kBlockInput, {"eh_proj"}},
    {Role::kBlockTokenInput, {"e_proj"}},
    {Role::kBlockStateInput, {"h_proj"}},
});

// DeepSeek's own, and then transformers'. Its save_pretrained writes a mixture, and one more.
constexpr auto kShortNames = std::to_array<Naming>({
    {Role::kEmbedding, {"embed", "embed_tokens"}},
    {Role::kHead, {"head", "lm_head"}},
    {Role::kAttentionNorm, {"attn_norm", "input_layernorm"}},
    {Role::kMlpNorm, {"ffn_norm", "post_attention_layernorm"}},
    {Role::kRouter, {"ffn.gate", "mlp.gate"}},
    {Role::kRouterBias, {"ffn.gate.bias", "mlp.gate.e_score_correction_bias"}},
    {Role::kRouterTable, {"ffn.gate.tid2eid", "mlp.gate.tid2eid"}},

    {Role::kQueryDown, {"attn.wq_a", "self_attn.q_a_proj"}},
    {Role::kQueryDownNorm, {"attn.q_norm", "self_attn.q_a_norm"}},
    {Role::kQueryUp, {"attn.wq_b", "self_attn.q_b_proj"}},
    {Role::kLatent, {"attn.wkv", "self_attn.kv_proj"}},
    {Role::kLatentNorm, {"attn.kv_norm", "self_attn.kv_norm", "attn.norm"}},
    {Role::kSinks, {"attn.attn_sink", "self_attn.sinks"}},
    {Role::kOutputDown, {"attn.wo_a", "self_attn.o_a_proj"}},
    {Role::kOutput, {"attn.wo_b", "self_attn.o_b_proj"}},

    {Role::kEntryValues, {"attn.compressor.wkv", "self_attn.compressor.kv_proj"}},
    {Role::kEntryGates, {"attn.compressor.wgate", "self_attn.compressor.gate_proj"}},
    {Role::kEntryPositionBias, {"attn.compressor.ape", "self_attn.compressor.position_bias"}},
    {Role::kEntryNorm, {"attn.compressor.norm", "self_attn.compressor.kv_norm"}},
    {Role::kIndexQuery, {"attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"}},
    {Role::kIndexWeights,
     {"attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"}},
    {Role::kIndexValues, {"attn.indexer.compressor.wkv", "self_attn.compressor.indexer.kv_proj"}},
    {Role::kIndexGates,
     {"attn.indexer.compressor.wgate", "self_attn.compressor.indexer.gate_proj"}},
    {Role::kIndexPositionBias,
     {"attn.indexer.compressor.ape", "self_attn.compressor.indexer.position_bias"}},
    {Role::kIndexNorm, {"attn.indexer.compressor.norm", "self_attn.compressor.indexer.kv_norm"}},

    {Role::kAttentionMix, {"hc_attn_fn", "attn_hc.fn"}},
    {Role::kAttentionMixBases, {"hc_attn_base", "attn_hc.base"}},
    {Role::kAttentionMixScales, {"hc_attn_scale", "attn_hc.scale"}},
    {Role::kMlpMix, {"hc_ffn_fn", "ffn_hc.fn"}},
    {Role::kMlpMixBases, {"hc_ffn_base", "ffn_hc.base"}},
    {Role::kMlpMixScales, {"hc_ffn_scale", "ffn_hc.scale"}},
    {Role::kHeadMix, {"hc_head_fn", "hc_head.hc_fn"}},
    {Role::kHeadMixBases, {"hc_head_base", "hc_head.hc_base"}},
    {Role::kHeadMixScales, {"hc_head_scale", "hc_head.hc_scale"}},
});

std::vector<std::string_view> LookUp(std::span<const Naming> names, Role role) {
  const auto naming = std::ranges::find(names, role, &Naming::role);
  if (naming == names.end()) return {};
  return {naming->spellings.begin(), std::ranges::find(naming->spellings, "")};
}

}  // namespace

std::vector<std::string_view> SpellingsOf(const Family& family, Role role) {
  std::vector<std::string_view> spellings;
  if (family.has_short_names) spellings = LookUp(kShortNames, role);
  if (spellings.empty()) spellings = LookUp(kUsualNames, role);
  if (!spellings.empty()) return spellings;
  switch (role) {
    case Role::kAttentionNorm:
      return {family.norm_names.attention};
    case Role::kAttentionOutputNorm:
      return {family.norm_names.attention_output};
    case Role::kMlpNorm:
      return {family.norm_names.mlp};
    case Role::kMlpOutputNorm:
      return {family.norm_names.mlp_output};
    default:
      CONCLAVE_CHECK(role == Role::kRouter);
      return {family.router_names.begin(), family.router_names.end()};
  }
}

}  // namespace conclave::model
