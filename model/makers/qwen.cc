#include <array>

#include "model/makers/makers.h"

namespace conclave::model {
namespace {

constexpr auto kQwen2MoeSharedExpert = std::to_array<MlpNames>({
    {"mlp.shared_expert.", "gate_proj", "up_proj", "down_proj"},
    {"mlp.shared_expert.", "gate_up_proj", "", "down_proj"},
});

constexpr auto kQwenHybridSettings = std::to_array<FixedSetting>({
    {"attention_bias", "false"},
    {"attn_output_gate", "true"},
    {"hidden_act", R"("silu")"},
    {"indexer_kv_heads", "1"},
    {"mtp_use_dedicated_embeddings", "false"},
    {"use_sliding_window", "false"},
});

constexpr Family kQwen3Next = {
    .name = "Qwen3-Next",
    .text_only = {"Qwen3NextForCausalLM", "qwen3_next"},
    .defaults = {.vocabulary_size = 151936,
                 .hidden_size = 2048,
                 .layers = 48,
                 .heads = 16,
                 .kv_heads = 2,
                 .head_size = 256,
                 .dense_width = 5632,
                 .experts = 512,
                 .experts_per_token = 10,
                 .expert_width = 512,
                 .gated_shared_width = 512,
                 .max_positions = 32768,
                 .rotated_share = 0.25,
                 .renormalizes = true},
    .names = {.shared_experts = kQwen2MoeSharedExpert, .block_place = BlockPlace::kModule},
    .qk_norm = QkNorm::kEachHead,
    .may_rotate_part = true,
    .gates_attention = true,
    .linear = LinearKind::kInterleavedDeltaNet,
    .norm_offset = 1,
    .mlp_rule = MlpRule::kMixed,
    .prediction_block = PredictionBlock::kConcatenated,
    .fixed_settings = kQwenHybridSettings,
};

// Qwen3.6 has the same labels.
constexpr Family kQwen35Moe = [] {
  Family family = kQwen3Next;
  family.name = "Qwen3.5-MoE";
  family.text_only = {"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"};
  family.multimodal = {"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"};
  family.defaults.vocabulary_size = 248320;
  family.defaults.layers = 40;
  family.defaults.experts = 256;
  family.defaults.experts_per_token = 8;
  family.linear = LinearKind::kDeltaNet;
  return family;
}();

constexpr Family kQwen35 = [] {
  Family family = kQwen35Moe;
  family.name = "Qwen3.5";
  family.text_only = {"Qwen3_5ForCausalLM", "qwen3_5_text"};
  family.multimodal = {"Qwen3_5ForConditionalGeneration", "qwen3_5"};
  family.defaults.hidden_size = 4096;
  family.defaults.layers = 32;
  family.defaults.kv_heads = 4;
  family.defaults.dense_width = 12288;
  family.mlp_rule = MlpRule::kDense;
  return family;
}();

constexpr Family kQwen38 = [] {
  Family family = kQwen35Moe;
  family.name = "Qwen3.8-Flash-Next";
  family.text_only = {"Qwen4ExpForCausalLM", "qwen4_exp_text"};
  family.multimodal = {"Qwen4ExpForConditionalGeneration", "qwen4_exp"};
  family.defaults.experts = 512;
  family.defaults.experts_per_token = 10;
  family.defaults.rotated_share = 1;
  family.defaults.index_heads = 4;
  family.indexer = IndexerKind::kPooledQwen;
  family.ngrams = NgramKind::kPerLayerEmbedding;
  family.streams = StreamKind::kGated;
  family.prediction_block = PredictionBlock::kSummedInStreams;
  return family;
}();

constexpr auto kQwenFamilies = std::to_array<Family>({
    {
        .name = "Qwen3-MoE",
        .text_only = {"Qwen3MoeForCausalLM", "qwen3_moe"},
        .defaults = {.vocabulary_size = 151936,
                     .hidden_size = 2048,
                     .layers = 24,
                     .kv_heads = 4,
                     .dense_width = 6144,
                     .experts = 128,
                     .experts_per_token = 8,
                     .expert_width = 768,
                     .max_positions = 32768,
                     .window = 4096},
        .window_rule = WindowRule::kEveryLayer,
        .window_needs_switch = true,
        .qk_norm = QkNorm::kEachHead,
        .bias_rule = BiasRule::kAllIfSet,
        .mlp_rule = MlpRule::kMixed,
    },
    {
        .name = "Qwen2-MoE",
        .text_only = {"Qwen2MoeForCausalLM", "qwen2_moe"},
        .defaults = {.vocabulary_size = 151936,
                     .hidden_size = 2048,
                     .layers = 24,
                     .heads = 16,
                     .kv_heads = 16,
                     .dense_width = 5632,
                     .experts = 60,
                     .experts_per_token = 4,
                     .expert_width = 1408,
                     .gated_shared_width = 5632,
                     .max_positions = 32768,
                     .window = 4096,
                     .max_window_layers = 28,
                     .has_biases = true},
        .names = {.shared_experts = kQwen2MoeSharedExpert},
        .window_rule = WindowRule::kAlternating,
        .window_needs_switch = true,
        .bias_rule = BiasRule::kInputsIfSet,
        .bias_key = "qkv_bias",
        .has_outlier_keys = true,
        .mlp_rule = MlpRule::kMixed,
    },
    {
        .name = "Qwen2",
        .text_only = {"Qwen2ForCausalLM", "qwen2"},
        .defaults = {.vocabulary_size = 151936,
                     .kv_heads = 32,
                     .dense_width = 22016,
                     .max_positions = 32768,
                     .window = 4096,
                     .max_window_layers = 28},
        .window_rule = WindowRule::kByLayerType,
        .window_needs_switch = true,
        .bias_rule = BiasRule::kInputs,
        .has_outlier_keys = true,
    },
    {
        .name = "Qwen3",
        .text_only = {"Qwen3ForCausalLM", "qwen3"},
        .defaults = {.vocabulary_size = 151936,
                     .kv_heads = 32,
                     .head_size = 128,
                     .dense_width = 22016,
                     .max_positions = 32768,
                     .window = 4096,
                     .max_window_layers = 28},
        .window_rule = WindowRule::kByLayerType,
        .window_needs_switch = true,
        .qk_norm = QkNorm::kEachHead,
        .bias_rule = BiasRule::kAllIfSet,
    },
    kQwen3Next,
    kQwen35Moe,
    kQwen35,
    kQwen38,
});

}  // namespace

std::span<const Family> QwenFamilies() { return kQwenFamilies; }

}  // namespace conclave::model
