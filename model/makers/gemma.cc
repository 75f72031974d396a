#include <array>

#include "model/makers/makers.h"

namespace conclave::model {
namespace {

constexpr TensorNames kGemma3Names = {.attention_output_norm = {"post_attention_layernorm"},
                                      .mlp_norm = {"pre_feedforward_layernorm"},
                                      .mlp_output_norm = {"post_feedforward_layernorm"}};

constexpr auto kGemma4Experts = std::to_array<MlpNames>({
    {"experts.", "gate_up_proj", "", "down_proj"},
    {"experts.", "gate_proj", "up_proj", "down_proj"},
    {"moe.experts.", "gate_proj", "up_proj", "down_proj"},
});
constexpr TensorNames kGemma4Names = [] {
  TensorNames names = kGemma3Names;
  names.router = {"router.proj"};
  names.shared_experts = kUsualMlpNames;
  names.experts = kGemma4Experts;
  return names;
}();
// The small models, E2B and E4B, differ in the first three.
constexpr auto kGemma4Settings = std::to_array<FixedSetting>({
    {"hidden_size_per_layer_input", "0"},
    {"num_kv_shared_layers", "0"},
    {"use_double_wide_mlp", "false"},
    {"use_bidirectional_attention", R"("vision")"},
});

constexpr Family kGemma4 = {
    .name = "Gemma 4",
    .text_only = {"Gemma4ForCausalLM", "gemma4_text"},
    .multimodal = {"Gemma4ForConditionalGeneration", "gemma4"},
    .defaults = {.vocabulary_size = 262144,
                 .hidden_size = 2304,
                 .layers = 30,
                 .heads = 8,
                 .kv_heads = 4,
                 .head_size = 256,
                 .dense_width = 9216,
                 .experts = 128,
                 .experts_per_token = 8,
                 .expert_width = 704,
                 .max_positions = 131072,
                 .window = 512,
                 .rope_base = 1e6,
                 .local_rope_base = 1e4,
                 .activation = "gelu_pytorch_tanh",
                 .ties_head = true},
    .names = kGemma4Names,
    .window_rule = WindowRule::kByPattern,
    .qk_norm = QkNorm::kEachHead,
    .bias_rule = BiasRule::kAllIfSet,
    .needs_rope_settings = true,
    .has_global_heads = true,
    .scales_embedding = true,
    .scales_layers = true,
    .may_cap_logits = true,
    .activation_key = "hidden_activation",
    .mlp_rule = MlpRule::kBesideDense,
    .fixed_settings = kGemma4Settings,
};

// The 12B model, whose text layers are those of a dense Gemma 4.
constexpr Family kGemma4Unified = [] {
  Family family = kGemma4;
  family.name = "Gemma 4 Unified";
  family.text_only = {"Gemma4UnifiedForCausalLM", "gemma4_unified_text"};
  family.multimodal = {"Gemma4UnifiedForConditionalGeneration", "gemma4_unified"};
  family.defaults.max_positions = 262144;
  family.defaults.window = 1024;
  family.mlp_rule = MlpRule::kDense;
  return family;
}();

constexpr auto kGemmaFamilies = std::to_array<Family>({
    {
        .name = "Gemma 3",
        .text_only = {"Gemma3ForCausalLM", "gemma3_text"},
        .multimodal = {"Gemma3ForConditionalGeneration", "gemma3"},
        .defaults = {.vocabulary_size = 262208,
                     .hidden_size = 2304,
                     .layers = 26,
                     .heads = 8,
                     .kv_heads = 4,
                     .head_size = 256,
                     .dense_width = 9216,
                     .max_positions = 131072,
                     .window = 4096,
                     .rope_base = 1e6,
                     .local_rope_base = 1e4,
                     .query_scalar = 256,
                     .activation = "gelu_pytorch_tanh",
                     .ties_head = true},
        .names = kGemma3Names,
        .window_rule = WindowRule::kByPattern,
        .qk_norm = QkNorm::kEachHead,
        .bias_rule = BiasRule::kAllIfSet,
        .scales_embedding = true,
        .norm_offset = 1,
        .activation_key = "hidden_activation",
    },
    kGemma4,
    kGemma4Unified,
});

}  // namespace

std::span<const Family> GemmaFamilies() { return kGemmaFamilies; }

}  // namespace conclave::model
