#include <array>

#include "model/makers/makers.h"

namespace conclave::model {
namespace {

constexpr MlpNames kFusedInSparseBlock = {"block_sparse_moe.experts.", "gate_up_proj", "",
                                          "down_proj"};

constexpr auto kMixtralExperts = std::to_array<MlpNames>({
    {"block_sparse_moe.experts.", "w1", "w3", "w2"},
    kUsualExpertNames.back(),
    kFusedInSparseBlock,
    kUsualExpertNames.front(),
});
constexpr TensorNames kMixtralNames = {.router = {"block_sparse_moe.gate", "mlp.gate"},
                                       .experts = kMixtralExperts};

constexpr auto kGraniteExperts = std::to_array<MlpNames>({
    {"block_sparse_moe.", "input_linear", "", "output_linear"},
    kFusedInSparseBlock,
});
constexpr TensorNames kGraniteNames = {
    .router = {"block_sparse_moe.router.layer", "block_sparse_moe.router"},
    .experts = kGraniteExperts};

constexpr auto kGptOssExperts = std::to_array<MlpNames>({
    {"mlp.experts.", "gate_up_proj", "", "down_proj", /*alternates=*/true},
});

constexpr auto kMinimaxSettings = std::to_array<FixedSetting>({
    {"attn_type_list", "1"},
    {"qk_norm_type", R"("per_layer")"},
    {"scoring_func", R"("sigmoid")"},
    {"shared_intermediate_size", "0"},
    {"use_qk_norm", "true"},
    {"use_routing_bias", "true"},
});

constexpr auto kOtherFamilies = std::to_array<Family>({
    {
        .name = "Mixtral",
        .text_only = {"MixtralForCausalLM", "mixtral"},
        .defaults = {.kv_heads = 8,
                     .experts = 8,
                     .experts_per_token = 2,
                     .expert_width = 14336,
                     .max_positions = 131072,
                     .norm_epsilon = 1e-5,
                     .rope_base = 1e6},
        .names = kMixtralNames,
        .window_rule = WindowRule::kEveryLayer,
        .mlp_rule = MlpRule::kExperts,
    },
    {
        .name = "Granite MoE",
        .text_only = {"GraniteMoeForCausalLM", "granitemoe"},
        .defaults = {.experts = 8, .experts_per_token = 2, .expert_width = 11008},
        .names = kGraniteNames,
        .bias_rule = BiasRule::kAllIfSet,
        .has_multipliers = true,
        .mlp_rule = MlpRule::kExperts,
    },
    {
        .name = "OLMoE",
        .text_only = {"OlmoeForCausalLM", "olmoe"},
        .defaults = {.vocabulary_size = 50304,
                     .hidden_size = 2048,
                     .layers = 16,
                     .heads = 16,
                     .experts = 64,
                     .experts_per_token = 8,
                     .expert_width = 2048,
                     .max_positions = 4096,
                     .norm_epsilon = 1e-5},
        .qk_norm = QkNorm::kAcrossHeads,
        .may_clip_qkv = true,
        .bias_rule = BiasRule::kAllIfSet,
        .mlp_rule = MlpRule::kExperts,
        .renormalizing_needs_switch = true,
    },
    {
        .name = "Llama",
        .text_only = {"LlamaForCausalLM", "llama"},
        .defaults = {.dense_width = 11008},
        .bias_rule = BiasRule::kAllIfSet,
    },
    {
        .name = "Mistral",
        .text_only = {"MistralForCausalLM", "mistral"},
        // transformers loads a Mistral that has `layer_types` as this, and then saves it as this.
        .derived = {"MinistralForCausalLM", "ministral"},
        .defaults = {.kv_heads = 8, .dense_width = 14336, .max_positions = 131072, .window = 4096},
        .window_rule = WindowRule::kAllUnlessTyped,
    },
    {
        .name = "gpt-oss",
        .text_only = {"GptOssForCausalLM", "gpt_oss"},
        .defaults = {.vocabulary_size = 201088,
                     .hidden_size = 2880,
                     .layers = 36,
                     .heads = 64,
                     .kv_heads = 8,
                     .head_size = 64,
                     .experts = 128,
                     .experts_per_token = 4,
                     .expert_width = 2880,
                     .max_positions = 131072,
                     .window = 128,
                     .window_period = 2,
                     .norm_epsilon = 1e-5,
                     .rope_base = 150000,
                     .has_biases = true,
                     .gate_limit = 7},
        .names = {.router = {"mlp.router"}, .experts = kGptOssExperts},
        .window_rule = WindowRule::kByPattern,
        .bias_rule = BiasRule::kAllIfSet,
        .needs_rope_settings = true,
        .has_sinks = true,
        .has_biased_experts = true,
        .mlp_rule = MlpRule::kExperts,
    },
    {
        .name = "MiniMax-M2",
        .text_only = {"MiniMaxM2ForCausalLM", "minimax_m2"},
        .defaults = {.vocabulary_size = 200064,
                     .hidden_size = 3072,
                     .layers = 62,
                     .heads = 48,
                     .kv_heads = 8,
                     .head_size = 128,
                     .experts = 256,
                     .experts_per_token = 8,
                     .expert_width = 1536,
                     .max_positions = 196608,
                     .rope_base = 5e6},
        .names = {.router = kMixtralNames.router,
                  .router_bias = {"block_sparse_moe.e_score_correction_bias",
                                  "mlp.e_score_correction_bias"},
                  .experts = kMixtralExperts},
        .qk_norm = QkNorm::kAcrossHeads,
        .may_rotate_part = true,
        .has_rotary_dim = true,
        .mlp_rule = MlpRule::kExperts,
        .scores_by_sigmoid = true,
        .fixed_settings = kMinimaxSettings,
    },
});

}  // namespace

std::span<const Family> OtherFamilies() { return kOtherFamilies; }

}  // namespace conclave::model
