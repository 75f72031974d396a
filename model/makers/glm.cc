#include <array>

#include "model/makers/makers.h"

namespace conclave::model {
namespace {

constexpr std::array kGlm4Mlps = {kUsualMlpNames.back(), kUsualMlpNames.front()};
constexpr TensorNames kGlm4Names = {.attention_output_norm = {"post_self_attn_layernorm"},
                                    .mlp_output_norm = {"post_mlp_layernorm"},
                                    .dense_mlp = kGlm4Mlps};

constexpr Family kGlm47Flash = {
    .name = "GLM-4.7-Flash",
    .text_only = {"Glm4MoeLiteForCausalLM", "glm4_moe_lite"},
    .defaults = {.vocabulary_size = 154880,
                 .hidden_size = 2048,
                 .layers = 47,
                 .heads = 20,
                 .dense_width = 10240,
                 .experts = 64,
                 .experts_per_token = 4,
                 .expert_width = 1536,
                 .max_positions = 202752,
                 .norm_epsilon = 1e-5,
                 .query_rank = 768,
                 .key_size = 192,
                 .value_size = 256,
                 .routing = {.score = ExpertScore::kSigmoid, .renormalizes = true, .scale = 1.8F}},
    .attention = AttentionKind::kMla,
    .pairing = RotaryPairing::kInterleaved,
    .may_list_dense_layers = true,
    .mlp_rule = MlpRule::kSharedAndRouted,
    .prediction_block = PredictionBlock::kConcatenated,
};

constexpr Family kGlm5 = [] {
  Family family = kGlm47Flash;
  family.name = "GLM-5";
  family.text_only = {"GlmMoeDsaForCausalLM", "glm_moe_dsa"};
  FamilyDefaults& defaults = family.defaults;
  defaults.hidden_size = 6144;
  defaults.layers = 78;
  defaults.heads = 64;
  defaults.dense_width = 12288;
  defaults.experts = 256;
  defaults.experts_per_token = 8;
  defaults.expert_width = 2048;
  defaults.query_rank = 2048;
  defaults.index_heads = 32;
  defaults.leading_dense_layers = 3;
  defaults.routing.scale = 2.5;
  family.indexer = IndexerKind::kGlm;
  return family;
}();

constexpr auto kGlm53Settings = std::to_array<FixedSetting>({
    {"hidden_act", R"("silu")"},
    {"index_kpool_always_select_tail", "true"},
    {"index_kpool_compress", "true"},
    {"mhc", "true"},
    {"mla_use_nope", "true"},
});

constexpr Family kGlm53Flash = [] {
  Family family = kGlm5;
  family.name = "GLM-5.3-Flash";
  family.text_only = {.model_type = "glm5_next_text"};
  family.multimodal = {"Glm5NextForConditionalGeneration", "glm5_next"};
  FamilyDefaults& defaults = family.defaults;
  defaults.hidden_size = 4096;
  defaults.layers = 45;
  defaults.experts = 288;
  defaults.max_positions = 1 << 20;
  defaults.gate_limit = 10;
  defaults.query_rank = 1536;
  defaults.key_size = 256;
  defaults.rotary_size = 0;
  family.latent_norms_follow_config = true;
  family.indexer = IndexerKind::kPooledGlm;
  family.linear = LinearKind::kKda;
  family.streams = StreamKind::kMeanAtHead;
  family.fixed_settings = kGlm53Settings;
  return family;
}();

constexpr auto kGlmFamilies = std::to_array<Family>({
    {
        .name = "GLM-4",
        .text_only = {"Glm4ForCausalLM", "glm4"},
        .defaults = {.vocabulary_size = 151552,
                     .layers = 40,
                     .kv_heads = 2,
                     .head_size = 128,
                     .dense_width = 13696,
                     .max_positions = 131072,
                     .norm_epsilon = 1.5625e-7,
                     .rotated_share = 0.5,
                     .has_biases = true},
        .names = kGlm4Names,
        .bias_rule = BiasRule::kInputsIfSet,
        .may_rotate_part = true,
        .pairing = RotaryPairing::kInterleaved,
    },
    {
        .name = "GLM-4V",
        .text_only = {.model_type = "glm4v_text"},
        .multimodal = {"Glm4vForConditionalGeneration", "glm4v"},
        .defaults = {.vocabulary_size = 151552,
                     .layers = 40,
                     .kv_heads = 2,
                     .dense_width = 13696,
                     .max_positions = 32768,
                     .norm_epsilon = 1e-5},
        .names = kGlm4Names,
        .bias_rule = BiasRule::kInputs,
        .may_rotate_part = true,
        .pairing = RotaryPairing::kInterleaved,
    },
    {
        .name = "GLM-4.5",
        .text_only = {"Glm4MoeForCausalLM", "glm4_moe"},
        .defaults = {.vocabulary_size = 151552,
                     .layers = 46,
                     .heads = 96,
                     .kv_heads = 8,
                     .dense_width = 10944,
                     .experts = 128,
                     .experts_per_token = 8,
                     .expert_width = 1408,
                     .max_positions = 131072,
                     .norm_epsilon = 1e-5,
                     .rotated_share = 0.5},
        .qk_norm = QkNorm::kEachHead,
        .qk_norm_needs_switch = true,
        .bias_rule = BiasRule::kInputsIfSet,
        .may_rotate_part = true,
        .mlp_rule = MlpRule::kSharedAndRouted,
        .prediction_block = PredictionBlock::kConcatenated,
    },
    {
        .name = "GLM-4.5V",
        .text_only = {.model_type = "glm4v_moe_text"},
        .multimodal = {"Glm4vMoeForConditionalGeneration", "glm4v_moe"},
        .defaults = {.vocabulary_size = 151424,
                     .layers = 46,
                     .heads = 96,
                     .kv_heads = 8,
                     .dense_width = 10944,
                     .experts = 128,
                     .experts_per_token = 8,
                     .expert_width = 1408,
                     .max_positions = 65536,
                     .norm_epsilon = 1e-5,
                     .rotated_share = 0.5,
                     .has_biases = true},
        .bias_rule = BiasRule::kInputsIfSet,
        .may_rotate_part = true,
        .mlp_rule = MlpRule::kSharedAndRouted,
    },
    kGlm47Flash,
    kGlm5,
    kGlm53Flash,
});

}  // namespace

std::span<const Family> GlmFamilies() { return kGlmFamilies; }

}  // namespace conclave::model
