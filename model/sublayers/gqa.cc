#include "model/sublayers/gqa.h"

#include <cmath>
#include <map>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "model/common/rope.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

double ReadScoreScale(const Family& family, const Config& config, int head_size) {
  if (family.has_multipliers) return config.Number("attention_multiplier", kPositive, 1);
  if (family.defaults.query_scalar == 0) return 1 / std::sqrt(head_size);
  return 1 /
         std::sqrt(config.Number("query_pre_attn_scalar", kPositive, family.defaults.query_scalar));
}

bool HasBiases(const Family& family, const Config& config) {
  if (family.bias_rule == BiasRule::kNone) return false;
  return family.bias_rule == BiasRule::kInputs ||
         config.Flag(family.bias_key, family.defaults.has_biases);
}

// What the attention of all layers has in common.
GqaSpec ReadCommonGqa(const Family& family, const Config& config, int hidden_size) {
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

  // Even 0 is a bound to transformers.
  if (family.may_clip_qkv && config.OptionalNumber("clip_qkv", {0, kPositive.max})) {
    config.Refuse("clip_qkv", "null");
  }

  const bool has_qk_norm = !family.qk_norm_needs_switch || config.Flag("use_qk_norm");
  const bool has_biases = HasBiases(family, config);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_size = head_size,
          .score_scale = static_cast<float>(ReadScoreScale(family, config, head_size)),
          .qk_norm = has_qk_norm ? family.qk_norm : QkNorm::kNone,
          .has_biases = has_biases,
          .has_output_bias = has_biases && family.bias_rule == BiasRule::kAllIfSet};
}

// What transformers makes of a config without `layer_types`.
std::vector<std::string> ImpliedLayerTypes(const Family& family, const Config& config, int layers,
                                           int window) {
  std::vector<std::string> types(layers, std::string(kSlidingAttention));
  if (family.window_rule == WindowRule::kByPattern) {
    const int period = config.Integer("sliding_window_pattern", kLayers, 6);
    for (int layer = period - 1; layer < layers; layer += period) types[layer] = kFullAttention;
    return types;
  }
  const int boundary = config.OptionalInteger("max_window_layers", kLayerNumbers)
                           .value_or(family.defaults.max_window_layers);
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = family.window_rule == WindowRule::kAlternating
                            ? layer < boundary && layer % 2 == 0
                            : layer >= boundary;
    if (window == 0 || !slides) types[layer] = kFullAttention;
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
  if (types.empty() && family.window_rule == WindowRule::kAllUnlessTyped) return windows;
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

}  // namespace

std::vector<GqaSpec> GqaSpec::Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model) {
  const GqaSpec common = ReadCommonGqa(family, config, model.hidden_size);
  const std::vector<int> windows = ReadWindows(family, config, layers);
  const int declared_positions = ReadMaxPositions(family, config);

  std::vector<GqaSpec> specs(layers, common);
  std::map<std::string_view, int> rope_by_type;
  for (int layer = 0; layer < layers; ++layer) {
    const std::string_view type = windows[layer] > 0 ? kSlidingAttention : kFullAttention;
    if (!rope_by_type.contains(type)) {
      rope_by_type[type] =
          AddRope(ReadRope(family, config, {type, common.head_size, declared_positions}), model);
    }
    specs[layer].window = windows[layer];
    specs[layer].rope = rope_by_type[type];
  }
  return specs;
}

void GqaSpec::Declare(const ModelBasics& model, TensorList& list) const {
  const int hidden = model.hidden_size;
  const int queries = heads * head_size;
  const int keys = kv_heads * head_size;
  list.Matrix("q", queries, hidden, {"self_attn.q_proj"});
  list.Matrix("k", keys, hidden, {"self_attn.k_proj"});
  list.Matrix("v", keys, hidden, {"self_attn.v_proj"});
  list.Matrix("o", hidden, queries, {"self_attn.o_proj"});
  if (has_biases) {
    list.Vector("q_bias", queries, {"self_attn.q_proj.bias"});
    list.Vector("k_bias", keys, {"self_attn.k_proj.bias"});
    list.Vector("v_bias", keys, {"self_attn.v_proj.bias"});
  }
  if (has_output_bias) list.Vector("o_bias", hidden, {"self_attn.o_proj.bias"});
  if (qk_norm != QkNorm::kNone) {
    const bool for_each_head = qk_norm == QkNorm::kEachHead;
    list.Norm("q_norm", for_each_head ? head_size : queries, {"self_attn.q_norm"});
    list.Norm("k_norm", for_each_head ? head_size : keys, {"self_attn.k_norm"});
  }
}

std::vector<StoreSpec> GqaSpec::Stores(Encoding encoding) const {
  return {{.role = "kv",
           .row_bytes = GroupedRowBytes(encoding, kv_heads, head_size),
           .window = window}};
}

}  // namespace conclave::model
