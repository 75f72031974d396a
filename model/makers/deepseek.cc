#include <array>

#include "model/makers/makers.h"

namespace conclave::model {
namespace {

// DeepSeek's own, and then transformers'.
constexpr auto kDeepseekV4SharedExperts = std::to_array<MlpNames>({
    {"ffn.shared_experts.", "w1", "w3", "w2"},
    kUsualSharedExpertNames.front(),
    kUsualSharedExpertNames.back(),
});
constexpr auto kDeepseekV4Experts = std::to_array<MlpNames>({
    {"ffn.experts.", "w1", "w3", "w2"},
    kUsualExpertNames.front(),
    kUsualExpertNames.back(),
});
constexpr TensorNames kDeepseekV4Names = {
    .embedding = {"embed", "embed_tokens"},
    .head = {"head", "lm_head"},
    .attention_norm = {"attn_norm", "input_layernorm"},
    .mlp_norm = {"ffn_norm", "post_attention_layernorm"},
    .router = {"ffn.gate", "mlp.gate"},
    .router_bias = {"ffn.gate.bias", "mlp.gate.e_score_correction_bias"},
    .shared_experts = kDeepseekV4SharedExperts,
    .experts = kDeepseekV4Experts,
    .usually_lack_prefix = true,
    .block_place = BlockPlace::kNumbered};

constexpr Family kDeepseekV3 = {
    .name = "DeepSeek V3",
    .text_only = {"DeepseekV3ForCausalLM", "deepseek_v3"},
    .multimodal = {"KimiK25ForConditionalGeneration", "kimi_k25"},
    .derived = {.model_type = "kimi_k2"},
    .defaults = {.vocabulary_size = 129280,
                 .hidden_size = 7168,
                 .layers = 61,
                 .heads = 128,
                 .dense_width = 18432,
                 .experts = 256,
                 .experts_per_token = 8,
                 .expert_width = 2048,
                 .max_positions = 4096,
                 .leading_dense_layers = 3,
                 .routing = {.score = ExpertScore::kSigmoid,
                             .renormalizes = true,
                             .scale = 2.5,
                             .groups = 8,
                             .kept_groups = 4}},
    .attention = AttentionKind::kMla,
    .pairing = RotaryPairing::kInterleaved,
    .mlp_rule = MlpRule::kSharedAndRouted,
    .prediction_block = PredictionBlock::kConcatenated,
};

constexpr Family kDeepseekV32 = [] {
  Family family = kDeepseekV3;
  family.name = "DeepSeek V3.2";
  family.text_only = {"DeepseekV32ForCausalLM", "deepseek_v32"};
  family.multimodal = family.derived = {};
  family.defaults.max_positions = 163840;
  family.indexer = IndexerKind::kDeepseek;
  family.may_list_dense_layers = true;
  return family;
}();

constexpr Family kDeepseekV4 = {
    .name = "DeepSeek V4",
    .text_only = {"DeepseekV4ForCausalLM", "deepseek_v4"},
    .defaults = {.vocabulary_size = 129280,
                 .layers = 43,
                 .heads = 64,
                 .head_size = 512,
                 .experts = 256,
                 .experts_per_token = 6,
                 .expert_width = 2048,
                 .max_positions = 1 << 20,
                 .window = 128,
                 .gate_limit = 10,
                 .query_rank = 1024,
                 .routing = {.score = ExpertScore::kRootOfSoftplus,
                             .renormalizes = true,
                             .scale = 1.5}},
    .names = kDeepseekV4Names,
    .attention = AttentionKind::kCompressed,
    .streams = StreamKind::kHyper,
    .may_route_by_token = true,
    .mlp_rule = MlpRule::kSharedAndRouted,
    .prediction_block = PredictionBlock::kSummedInStreams,
    .may_have_dspark = true,
};

constexpr Family kDeepseekV41 = [] {
  Family family = kDeepseekV4;
  family.name = "DeepSeek V4.1";
  // The release has a vision tower under the first of each pair.
  family.text_only = {"DeepseekV41ForCausalLM", "deepseek_v41"};
  family.derived = {"DeepseekV41ForConditionalGeneration", "deepseek_v41_text"};
  family.defaults.hidden_size = 5120;
  family.defaults.layers = 40;
  family.defaults.experts = 384;
  family.defaults.expert_width = 2304;
  family.defaults.norm_epsilon = 1e-20;
  family.defaults.query_rank = 1280;
  family.defaults.index_heads = 32;
  family.attention = AttentionKind::kSharedCompressed;
  family.ngrams = NgramKind::kEngram;
  family.streams = StreamKind::kLagging;
  family.may_route_by_token = false;
  family.prediction_block = PredictionBlock::kNone;
  return family;
}();

constexpr auto kDeepseekFamilies = std::to_array<Family>({
    {
        .name = "DeepSeek V2",
        .text_only = {"DeepseekV2ForCausalLM", "deepseek_v2"},
        .defaults = {.vocabulary_size = 102400,
                     .dense_width = 11008,
                     .experts = 64,
                     .experts_per_token = 6,
                     .expert_width = 1407,
                     .leading_dense_layers = 0,
                     .shared_experts = 2,
                     .routing = {.score = ExpertScore::kSoftmax}},
        .attention = AttentionKind::kMla,
        .pairing = RotaryPairing::kInterleaved,
        .mlp_rule = MlpRule::kSharedAndRouted,
    },
    kDeepseekV3,
    kDeepseekV32,
    kDeepseekV4,
    kDeepseekV41,
});

}  // namespace

std::span<const Family> DeepseekFamilies() { return kDeepseekFamilies; }

}  // namespace conclave::model
