#include "model/describe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "model/describe_latents.h"
#include "model/describe_mlps.h"
#include "model/rope.h"
#include "model/size_limits.h"
#include "model/unused_settings.h"

namespace conclave::model {
namespace {

void RefuseUnimplemented(const Config& config) {
  for (const std::string_view key : {"mlp_bias", "use_bidirectional_attention"}) {
    if (config.Flag(key)) config.Refuse(key, "false");
  }
  if (!config.Flag("is_causal", true)) config.Refuse("is_causal", "true");
  for (const std::string_view key : {"attn_logit_softcapping", "final_logit_softcapping",
                                     "per_layer_config", "dual_chunk_attention_config"}) {
    if (config.IsSet(key)) config.Refuse(key, "none");
  }
}

Activation ReadActivation(const Family& family, const Config& config) {
  const std::string name =
      config.Text(family.activation_key).value_or(std::string(family.defaults.activation));
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name != "silu" && name != "swish") {
    config.Refuse(family.activation_key, "silu or gelu_pytorch_tanh");
  }
  return Activation::kSilu;
}

double ReadScoreScale(const Family& family, const Config& config, int head_size) {
  if (family.has_multipliers) return config.Number("attention_multiplier", kPositive, 1);
  if (family.defaults.query_scalar == 0) return 1 / std::sqrt(head_size);
  return 1 /
         std::sqrt(config.Number("query_pre_attn_scalar", kPositive, family.defaults.query_scalar));
}

bool HasBiases(const Family& family, const Config& config) {
  if (family.bias_rule == BiasRule::kNone) return false;
  return family.bias_rule == BiasRule::kInputs ||
         config.Flag("attention_bias", family.defaults.has_biases);
}

// What the attention of all layers has in common.
AttentionSpec ReadAttention(const Family& family, const Config& config, int hidden_size) {
  const FamilyDefaults& defaults = family.defaults;
  const int heads = config.Integer("num_attention_heads", kHeads, defaults.heads);

  constexpr std::string_view kKvHeads = "num_key_value_heads";
  const bool as_many_as_heads = defaults.kv_heads == 0 || config.IsNull(kKvHeads);
  const int kv_heads = config.OptionalInteger(kKvHeads, kHeads)
                           .value_or(as_many_as_heads ? heads : defaults.kv_heads);
  if (heads % kv_heads != 0) {
    config.Reject(kKvHeads, fmt::format("a divisor of num_attention_heads ({})", heads));
  }

  int head_size = config.OptionalInteger("head_dim", kHeadSizes)
                      .value_or(defaults.head_size != 0 ? defaults.head_size : hidden_size / heads);
  if (head_size % 2 != 0 || head_size < kHeadSizes.min || head_size > kHeadSizes.max) {
    config.Reject("head_dim", fmt::format("an even size up to {:.0f} (it works out as {})",
                                          kHeadSizes.max, head_size));
    head_size = 2;
  }

  const bool has_biases = HasBiases(family, config);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_size = head_size,
          .score_scale = static_cast<float>(ReadScoreScale(family, config, head_size)),
          .normalizes_heads = family.normalizes_heads &&
                              (!family.head_norm_needs_switch || config.Flag("use_qk_norm")),
          .has_biases = has_biases,
          .has_output_bias = has_biases && family.bias_rule == BiasRule::kAllIfSet,
          .normalizes_output = !family.norm_names.attention_output.empty()};
}

// What transformers makes of a config without `layer_types`.
std::vector<std::string> ImpliedLayerTypes(const Family& family, const Config& config, int layers,
                                           int window) {
  std::vector<std::string> types(layers, std::string(kSlidingAttention));
  if (family.window_rule == WindowRule::kByPattern) {
    const int period = config.Integer("sliding_window_pattern", kLayers, 6);
    for (int layer = period - 1; layer < layers; layer += period) types[layer] = kFullAttention;
  } else {
    const int full_layers = config.OptionalInteger("max_window_layers", kLayerNumbers)
                                .value_or(family.defaults.full_attention_layers);
    std::fill_n(types.begin(), window == 0 ? layers : std::min(full_layers, layers),
                kFullAttention);
  }
  return types;
}

// The window of each layer, 0 for full attention.
std::vector<int> ReadWindows(const Family& family, const Config& config, int layers) {
  int window = 0;
  const bool is_on = !family.window_needs_switch || config.Flag("use_sliding_window");
  if (family.window_rule != WindowRule::kNoLayer && is_on && !config.IsNull("sliding_window")) {
    window = config.Integer("sliding_window", kPositions, family.defaults.window);
  }
  std::vector<int> windows(layers, window);
  if (family.window_rule == WindowRule::kNoLayer || family.window_rule == WindowRule::kEveryLayer) {
    return windows;
  }

  std::vector<std::string> types = config.Texts("layer_types");
  if (types.empty()) types = ImpliedLayerTypes(family, config, layers, window);
  if (std::cmp_not_equal(types.size(), layers)) {
    config.Reject("layer_types", fmt::format("one type for each of {} layers", layers));
    return windows;
  }
  for (int layer = 0; layer < layers; ++layer) {
    if (types[layer] == kFullAttention) {
      windows[layer] = 0;
    } else if (types[layer] != kSlidingAttention) {
      config.Refuse("layer_types", "only full_attention and sliding_attention");
    } else if (window == 0) {
      config.Reject(is_on ? "sliding_window" : "use_sliding_window",
                    "a window, since some layers have sliding_attention");
    }
  }
  return windows;
}

void DescribeGroupedAttention(const Family& family, const Config& config, ModelDescription& model) {
  const AttentionSpec common = ReadAttention(family, config, model.hidden_size);
  const std::vector<int> windows =
      ReadWindows(family, config, static_cast<int>(model.layers.size()));
  const int declared_positions =
      config.Integer("max_position_embeddings", kPositions, family.defaults.max_positions);

  std::map<std::string_view, int> rope_by_type;
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const std::string_view type = windows[layer] > 0 ? kSlidingAttention : kFullAttention;
    if (!rope_by_type.contains(type)) {
      rope_by_type[type] =
          AddRope(ReadRope(family, config, {type, common.head_size, declared_positions}), model);
    }
    AttentionSpec& attention = model.layers[layer].attention;
    attention = common;
    attention.window = windows[layer];
    attention.rope = rope_by_type[type];
  }
}

void DescribeAttention(const Family& family, const Config& config, ModelDescription& model) {
  switch (family.attention_rule) {
    case AttentionRule::kGrouped:
      return DescribeGroupedAttention(family, config, model);
    case AttentionRule::kExpanded:
      return DescribeExpandedAttention(family, config, model);
    case AttentionRule::kCompressed:
      return DescribeCompressedAttention(family, config, model);
  }
}

StreamSpec ReadStreams(const Config& config) {
  return {.count = config.Integer("hc_mult", kStreams, 4),
          .iterations = config.Integer("hc_sinkhorn_iters", {1, 1000}, 20),
          .epsilon = static_cast<float>(config.Number("hc_eps", {0, 1}, 1e-6))};
}

ModelDescription DescribeTextModel(const Family& family, const Config& config, bool with_block) {
  const FamilyDefaults& defaults = family.defaults;
  RefuseUnimplemented(config);

  ModelDescription model = {
      .family = std::string(family.name),
      .vocabulary_size = config.Integer("vocab_size", kVocabularySizes, defaults.vocabulary_size),
      .hidden_size = config.Integer("hidden_size", kWidths, defaults.hidden_size),
      .norm_epsilon =
          static_cast<float>(config.Number("rms_norm_eps", {0, 1}, defaults.norm_epsilon)),
      .norm_offset = family.norm_offset,
      .activation = ReadActivation(family, config)};
  if (family.scales_embedding) {
    model.embedding_scale = static_cast<float>(std::sqrt(model.hidden_size));
  }
  if (family.has_multipliers) {
    model.embedding_scale = static_cast<float>(config.Number("embedding_multiplier", kPositive, 1));
    model.residual_scale = static_cast<float>(config.Number("residual_multiplier", kPositive, 1));
    model.logit_scale = static_cast<float>(1 / config.Number("logits_scaling", kPositive, 1));
  }
  if (family.limits_gate) {
    model.gate_limit = static_cast<float>(config.Number("swiglu_limit", {0, kPositive.max}, 10));
  }
  if (family.has_streams) model.streams = ReadStreams(config);
  if (with_block) model.prediction_block = family.prediction_block;
  model.layers.resize(config.Integer("num_hidden_layers", kLayers, defaults.layers) +
                      (model.has_prediction_block() ? 1 : 0));
  DescribeAttention(family, config, model);
  WarnOfUnusedRopeKeys(config, model);
  DescribeMlps(family, config, model);
  return model;
}

}  // namespace

ModelDescription DescribeModel(const Family& family, const Config& config, bool with_block) {
  return DescribeTextModel(family, config.TextModel(), with_block);
}

bool MayTieHead(const Family& family, const Config& config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return config.Flag(kKey, family.defaults.ties_head) || config.TextModel().Flag(kKey);
}

}  // namespace conclave::model
