#include "model/sublayers/gqa.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "model/common/rope.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

double ReadScoreScale(const Family& family, const Config& config, int head_size) {
  if (family.has_multipliers) return config.Number("attention_multiplier", kPositive, 1);
  if (family.has_global_heads) return 1;
  if (family.defaults.query_scalar == 0) return 1 / std::sqrt(head_size);
  return 1 /
         std::sqrt(config.Number("query_pre_attn_scalar", kPositive, family.defaults.query_scalar));
}

bool HasBiases(const Family& family, const Config& config) {
  if (family.bias_rule == BiasRule::kNone) return false;
  return family.bias_rule == BiasRule::kInputs ||
         config.Flag(family.bias_key, family.defaults.has_biases);
}

int ReadKvHeads(const Config& config, std::string_view key, int heads, int fallback) {
  const int kv_heads = config.OptionalInteger(key, kHeads).value_or(fallback);
  if (heads % kv_heads == 0) return kv_heads;
  config.Reject(key, fmt::format("a divisor of num_attention_heads ({})", heads));
  return heads;
}

int ReadHeadSize(const Config& config, std::string_view key, int fallback) {
  const int size = config.OptionalInteger(key, kHeadSizes).value_or(fallback);
  if (size % 2 == 0 && size >= kHeadSizes.min && size <= kHeadSizes.max) return size;
  config.Reject(
      key, fmt::format("an even size up to {:.0f} (it works out as {})", kHeadSizes.max, size));
  return 2;
}

// What the attention of all layers has in common.
GqaSpec ReadCommonGqa(const Family& family, const Config& config, int hidden_size) {
  const FamilyDefaults& defaults = family.defaults;
  const int heads = config.Integer("num_attention_heads", kHeads, defaults.heads);

  constexpr std::string_view kKvHeads = "num_key_value_heads";
  const bool as_many_as_heads = defaults.kv_heads == 0 || config.IsNull(kKvHeads);
  const int kv_heads =
      ReadKvHeads(config, kKvHeads, heads, as_many_as_heads ? heads : defaults.kv_heads);
  const int head_size = ReadHeadSize(
      config, "head_dim", defaults.head_size != 0 ? defaults.head_size : hidden_size / heads);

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
          .has_output_bias = has_biases && family.bias_rule == BiasRule::kAllIfSet,
          .has_sinks = family.has_sinks,
          .is_gated = family.gates_attention,
          .norms_values = family.has_global_heads};
}

// transformers saves these sizes for each layer, under a number that it may pad with zeros.
void ReadGlobalHeads(const Config& config, int layer, int layers, GqaSpec& spec) {
  spec.values_are_keys = config.Flag("attention_k_eq_v");
  spec.head_size = ReadHeadSize(config, "global_head_dim", 512);
  if (spec.values_are_keys) {
    spec.kv_heads = ReadKvHeads(config, "num_global_key_value_heads", spec.heads, spec.kv_heads);
  }
  const Config all = config.Section("per_layer_config");
  for (size_t digits = 1; digits <= std::to_string(layers).size(); ++digits) {
    const Config own = all.Section(fmt::format("{:0{}}", layer, digits));
    spec.head_size = ReadHeadSize(own, "head_dim", spec.head_size);
    spec.kv_heads = ReadKvHeads(own, "num_key_value_heads", spec.heads, spec.kv_heads);
  }
}

// Which channels of a key end a latent row, and which of a query meet that row's.
void DeclareLatentChannels(const GqaSpec& spec, TensorList& list) {
  std::vector<int32_t> of_key(spec.head_size);
  std::iota(of_key.begin(), of_key.end(), 0);
  std::vector<int32_t> of_query(spec.head_size, -1);
  if (spec.values_are_keys) {
    const auto is_turned = [&](int channel) {
      return channel % (spec.head_size / 2) < spec.turned_pairs;
    };
    std::ranges::replace_copy_if(of_key, of_query.begin(), is_turned, -1);
    std::erase_if(of_key, std::not_fn(is_turned));
  }
  of_query.insert(of_query.end(), of_key.begin(), of_key.end());
  list.AddConstant("key_channels", of_key);
  list.AddConstant("query_channels", of_query);
}

// What transformers makes of a config without `layer_types`.
std::vector<std::string> ImpliedLayerTypes(const Family& family, const Config& config, int layers,
                                           int window) {
  std::vector<std::string> types(layers, std::string(kSlidingAttention));
  if (family.window_rule == WindowRule::kByPattern) {
    const int period =
        config.Integer("sliding_window_pattern", kLayers, family.defaults.window_period);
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
  std::map<std::pair<std::string_view, int>, int> ropes;  // by type of layer and size of head
  for (int layer = 0; layer < layers; ++layer) {
    GqaSpec& spec = specs[layer];
    spec.window = windows[layer];
    if (family.has_global_heads && spec.window == 0) ReadGlobalHeads(config, layer, layers, spec);
    const std::string_view type = spec.window > 0 ? kSlidingAttention : kFullAttention;
    const auto [known, is_new] = ropes.try_emplace({type, spec.head_size});
    if (is_new) {
      Rope rope = ReadRope(family, config, {type, spec.head_size, declared_positions});
      if (spec.values_are_keys) std::erase(rope.spec.inverse_frequencies, 0);
      known->second = AddRope(rope, model);
    }
    spec.rope = known->second;
    spec.turned_pairs = static_cast<int>(model.ropes[spec.rope].inverse_frequencies.size());
  }
  const std::vector<TokenIndexerSpec> indexers =
      TokenIndexerSpec::Read(family, config, layers, 2 * specs.front().turned_pairs, model);
  for (int layer = 0; layer < layers; ++layer) specs[layer].indexer = indexers[layer];
  return specs;
}

void GqaSpec::Declare(const ModelBasics& model, TensorList& list) const {
  const int hidden = model.hidden_size;
  const int queries = heads * head_size;
  const int keys = kv_heads * head_size;
  if (is_gated) {
    list.Matrix("q_and_gates", 2 * queries, hidden, {"self_attn.q_proj"}).cuts = {
        Cut::Joining("q", {{heads, 0, head_size, 2 * head_size}}),
        Cut::Joining("q_gates", {{heads, head_size, head_size, 2 * head_size}})};
  } else {
    list.Matrix("q", queries, hidden, {"self_attn.q_proj"});
  }
  list.Matrix("k", keys, hidden, {"self_attn.k_proj"});
  if (!values_are_keys) list.Matrix("v", keys, hidden, {"self_attn.v_proj"});
  list.Matrix("o", hidden, queries, {"self_attn.o_proj"});
  if (has_biases) {
    list.Vector("q_bias", queries, {"self_attn.q_proj.bias"});
    list.Vector("k_bias", keys, {"self_attn.k_proj.bias"});
    if (!values_are_keys) list.Vector("v_bias", keys, {"self_attn.v_proj.bias"});
  }
  if (has_output_bias) list.Vector("o_bias", hidden, {"self_attn.o_proj.bias"});
  if (qk_norm != QkNorm::kNone) {
    const bool for_each_head = qk_norm == QkNorm::kEachHead;
    list.Norm("q_norm", for_each_head ? head_size : queries, {"self_attn.q_norm"});
    list.Norm("k_norm", for_each_head ? head_size : keys, {"self_attn.k_norm"});
  }
  if (has_sinks) list.Vector("sinks", heads, {"self_attn.sinks"});
  if (has_latent_rows()) DeclareLatentChannels(*this, list);
  indexer.Declare(model, hidden, list);
}

std::vector<StoreSpec> GqaSpec::Stores(Encoding encoding) const {
  if (has_latent_rows()) {
    const LatentRowFormat row = {encoding, latent_row_size(),
                                 values_are_keys ? 2 * turned_pairs : 0};
    std::vector<StoreSpec> stores;
    for (int head = 0; head < kv_heads; ++head) {
      stores.push_back({fmt::format("kv_{}", head), row.bytes(), row});
    }
    indexer.AddStores(encoding, stores);
    return stores;
  }
  return {{.role = "kv",
           .row_bytes = GroupedRowBytes(encoding, kv_heads, head_size),
           .window = window}};
}

}  // namespace conclave::model
