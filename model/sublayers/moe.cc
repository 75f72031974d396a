#include "model/sublayers/moe.h"

#include <algorithm>
#include <span>
#include <string>

#include <fmt/core.h>

#include "model/common/layer_lists.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

int CountExperts(const Family& family, const Config& config, int layers) {
  const int most = kMaxExpertsInAllLayers / layers;
  const Range counts = {family.mlp_rule == MlpRule::kMixed ? 0.0 : 1.0, static_cast<double>(most)};
  const std::string_view own_key =
      family.mlp_rule == MlpRule::kSharedAndRouted ? "n_routed_experts" : "num_experts";
  const std::optional<int> own = config.OptionalInteger(own_key, counts);
  // transformers 5 accepts this name in nearly every family.
  const int experts = config.OptionalInteger("num_local_experts", counts)
                          .value_or(own.value_or(family.defaults.experts));
  if (own.value_or(experts) != experts) {
    config.Reject(own_key, fmt::format("the same as num_local_experts ({})", experts));
  }
  return experts;
}

void ReadGroups(const Config& config, const MoeSpec& moe, RoutingRule& rule) {
  const int groups = config.Integer("n_group", {1, kMaxRoutingGroups}, rule.groups);
  const int kept = config.Integer("topk_group", {1, static_cast<double>(groups)},
                                  std::min(rule.kept_groups, groups));
  const int group_size = moe.experts / groups;
  if (moe.experts % groups != 0 || (kept < groups && group_size < 2)) {
    config.Reject(
        "n_group",
        fmt::format("a count that divides the {} experts into groups of two or more", moe.experts));
  } else if (kept < groups && kept * group_size < moe.experts_per_token) {
    config.Reject("topk_group", fmt::format("enough groups of {} to choose {} experts from",
                                            group_size, moe.experts_per_token));
  }
  rule.groups = groups;
  rule.kept_groups = kept;
}

bool RoutesInGroups(ExpertScore score, const Config& config) {
  constexpr std::string_view kKey = "topk_method";
  if (score != ExpertScore::kSoftmax) {
    if (config.Text(kKey).value_or("noaux_tc") != "noaux_tc") config.Refuse(kKey, "noaux_tc");
    return score == ExpertScore::kSigmoid;
  }
  const std::string method = config.Text(kKey).value_or("greedy");
  if (method == "group_limited_greedy") return true;
  if (method != "greedy") config.Refuse(kKey, "greedy or group_limited_greedy");
  return false;
}

std::string_view ScoreName(ExpertScore score) {
  if (score == ExpertScore::kSoftmax) return "softmax";
  return score == ExpertScore::kSigmoid ? "sigmoid" : "sqrtsoftplus";
}

RoutingRule ReadRouting(const RoutingRule& usual, const Config& config, const MoeSpec& moe) {
  const std::string_view score = ScoreName(usual.score);
  if (config.Text("scoring_func").value_or(std::string(score)) != score) {
    config.Refuse("scoring_func", score);
  }
  RoutingRule rule = usual;
  rule.renormalizes = config.Flag("norm_topk_prob", usual.renormalizes);
  // For the other scores, transformers and DeepSeek's code disagree on what a change would mean.
  if (rule.score != ExpertScore::kSigmoid && rule.renormalizes != usual.renormalizes) {
    config.Refuse("norm_topk_prob", usual.renormalizes ? "true" : "false");
  }
  rule.scale = static_cast<float>(config.Number("routed_scaling_factor", kPositive, usual.scale));
  if (RoutesInGroups(rule.score, config)) ReadGroups(config, moe, rule);
  return rule;
}

// Has no experts if the model has none.
MoeSpec ReadMoe(const Family& family, const Config& config, int layers) {
  const MlpRule rule = family.mlp_rule;
  const bool is_dense = rule == MlpRule::kDense ||
                        (rule == MlpRule::kBesideDense && !config.Flag("enable_moe_block"));
  MoeSpec moe = {.experts = is_dense ? 0 : CountExperts(family, config, layers),
                 .has_biases = family.has_biased_experts};
  if (moe.experts == 0) return moe;

  const std::string_view chosen_key =
      rule == MlpRule::kBesideDense ? "top_k_experts" : "num_experts_per_tok";
  moe.experts_per_token = config.Integer(chosen_key, kWidths, family.defaults.experts_per_token);
  if (moe.experts_per_token > moe.experts) {
    config.Reject(chosen_key, fmt::format("at most the {} experts", moe.experts));
  }
  moe.width =
      config.Integer(rule == MlpRule::kExperts ? "intermediate_size" : "moe_intermediate_size",
                     kWidths, family.defaults.expert_width);
  if (rule == MlpRule::kSharedAndRouted) {
    const Range counts = {0, kWidths.max / moe.width};
    moe.shared_width =
        moe.width * config.Integer("n_shared_experts", counts, family.defaults.shared_experts);
    moe.routing = ReadRouting(family.defaults.routing, config, moe);
    moe.has_router_bias = moe.routing.score != ExpertScore::kSoftmax;
  } else if (rule == MlpRule::kBesideDense) {
    moe.shared_width = config.Integer("intermediate_size", kWidths, family.defaults.dense_width);
    moe.is_beside_dense = moe.routing.renormalizes = true;
  } else {
    const bool always = rule == MlpRule::kExperts && !family.renormalizing_needs_switch;
    moe.routing.renormalizes =
        always || config.Flag("norm_topk_prob", family.defaults.renormalizes);
    if (family.scores_by_sigmoid) moe.routing.score = ExpertScore::kSigmoid;
    moe.has_router_bias = family.scores_by_sigmoid;
  }
  if (family.defaults.gated_shared_width > 0) {
    constexpr std::string_view kKey = "shared_expert_intermediate_size";
    moe.shared_width = config.Integer(kKey, {0, kWidths.max}, family.defaults.gated_shared_width);
    if (moe.shared_width == 0) config.Refuse(kKey, "a width above 0");
    moe.gates_shared = true;
  }
  return moe;
}

// Which layers are dense even though the model has experts.
std::vector<bool> ReadDenseLayers(const Family& family, const Config& config, int layers) {
  std::vector<bool> is_dense(layers);
  if (family.mlp_rule == MlpRule::kSharedAndRouted && family.defaults.dense_width > 0) {
    const int leading = config.Integer("first_k_dense_replace", kLayerNumbers,
                                       family.defaults.leading_dense_layers);
    std::fill_n(is_dense.begin(), std::min(leading, layers), true);
    if (family.may_list_dense_layers) {
      const std::vector<std::string> types =
          ReadLayerList(config, "mlp_layer_types", layers, {"dense", "sparse"},
                        [&](int layer) { return layer < leading ? "dense" : "sparse"; });
      for (int layer = 0; layer < layers; ++layer) is_dense[layer] = types[layer] == "dense";
    }
    if (config.Integer("moe_layer_freq", kLayers, 1) != 1) config.Refuse("moe_layer_freq", "1");
  } else if (family.mlp_rule == MlpRule::kMixed) {
    const int sparse_step = config.Integer("decoder_sparse_step", kLayers, 1);
    for (int layer = 0; layer < layers; ++layer) is_dense[layer] = (layer + 1) % sparse_step != 0;
    for (const int layer : config.Integers("mlp_only_layers", kLayerNumbers)) {
      if (layer < layers) is_dense[layer] = true;
    }
  }
  return is_dense;
}

MoeSpec WithDsparkExperts(const Config& config, MoeSpec moe) {
  moe.experts = config.Integer("dspark_n_routed_experts", {1, 1 << 16}, moe.experts);
  moe.experts_per_token =
      config.Integer("dspark_num_experts_per_tok", {1, static_cast<double>(moe.experts)},
                     std::min(moe.experts_per_token, moe.experts));
  return moe;
}

// For a model whose every layer has experts.
void MarkTokenRouting(const Config& config, int vocabulary_size,
                      std::span<std::optional<MoeSpec>> layers) {
  constexpr std::string_view kKey = "mlp_layer_types";
  std::vector<std::string> types = config.Texts(kKey);
  if (types.empty()) {
    types.assign(config.Integer("num_hash_layers", kLayerNumbers, 3), "hash_moe");
  } else if (std::ssize(types) < std::ssize(layers)) {
    config.Reject(kKey, fmt::format("an entry for each of {} layers", layers.size()));
  }
  types.resize(layers.size(), "moe");
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if (types[layer] == "moe") continue;
    if (types[layer] != "hash_moe") config.Refuse(kKey, "only hash_moe and moe");
    MoeSpec& moe = *layers[layer];
    moe.routes_by_token = true;
    moe.has_router_bias = false;
    if (const int most = kMaxRouterTableEntries / vocabulary_size; moe.experts_per_token > most) {
      config.Reject("num_experts_per_tok", fmt::format("at most {} in a table of tokens", most));
    }
  }
}

}  // namespace

std::vector<std::optional<MoeSpec>> MoeSpec::Read(const Family& family, const Config& config,
                                                  int layers, const ModelBasics& model) {
  const MoeSpec moe = ReadMoe(family, config, layers);
  const int main_layers = layers - model.draft_layers();
  std::vector<bool> is_dense = ReadDenseLayers(family, config, main_layers);
  is_dense.resize(layers);  // an MTP block always has experts
  std::vector<std::optional<MoeSpec>> specs(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (moe.experts > 0 && !is_dense[layer]) specs[layer] = moe;
  }
  for (int layer = main_layers; model.has_dspark() && layer < layers; ++layer) {
    specs[layer] = WithDsparkExperts(config, moe);
  }
  if (family.may_route_by_token) {
    MarkTokenRouting(config, model.vocabulary_size, std::span(specs).first(main_layers));
  }
  return specs;
}

void MoeSpec::Declare(const ModelBasics& model, TensorList& list) const {
  const TensorNames& names = model.names;
  list.FloatMatrix("router", experts, model.hidden_size, names.router).part = "router";
  if (has_router_bias) list.Vector("router_bias", experts, names.router_bias);
  if (has_biases) {
    list.Vector("router_logit_bias", experts, {"mlp.router.bias"});
    list.Add("gate_and_up_biases", TensorKind::kValues, experts, 2 * width,
             {"mlp.experts.gate_up_proj_bias"});
    list.Add("down_biases", TensorKind::kValues, experts, model.hidden_size,
             {"mlp.experts.down_proj_bias"});
  }
  if (is_beside_dense) {
    list.Vector("router_norm", model.hidden_size, {"router.scale"});
    list.Vector("expert_scales", experts, {"router.per_expert_scale"});
    list.Norm("experts_norm", model.hidden_size, {"pre_feedforward_layernorm_2"});
    list.Norm("shared_output_norm", model.hidden_size, {"post_feedforward_layernorm_1"});
    list.Norm("experts_output_norm", model.hidden_size, {"post_feedforward_layernorm_2"});
  }
  if (routes_by_token) {
    list.Add("router_table", TensorKind::kExpertNumbers, model.vocabulary_size, experts_per_token,
             {"ffn.gate.tid2eid", "mlp.gate.tid2eid"});
  }
  if (gates_shared) {
    list.FloatMatrix("shared_gate", 1, model.hidden_size, {"mlp.shared_expert_gate"}).part =
        "router";
  }
  if (shared_width > 0) {
    list.mlps.push_back(
        {.width = shared_width, .names = names.shared_experts, .part = "shared experts"});
  }
  list.mlps.push_back(
      {.width = width, .experts = experts, .names = names.experts, .part = "experts"});
}

}  // namespace conclave::model
