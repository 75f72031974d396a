#include "model/sublayers/moe.h"

#include <algorithm>
#include <span>
#include <string>

#include <fmt/core.h>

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
  MoeSpec moe = {.experts = rule == MlpRule::kDense ? 0 : CountExperts(family, config, layers)};
  if (moe.experts == 0) return moe;

  moe.experts_per_token =
      config.Integer("num_experts_per_tok", kWidths, family.defaults.experts_per_token);
  if (moe.experts_per_token > moe.experts) {
    config.Reject("num_experts_per_tok", fmt::format("at most the {} experts", moe.experts));
  }
  moe.width =
      config.Integer(rule == MlpRule::kExperts ? "intermediate_size" : "moe_intermediate_size",
                     kWidths, family.defaults.expert_width);
  if (rule == MlpRule::kSharedAndRouted) {
    // With streams there is no residual to add to, so the routed experts add to the shared ones.
    const Range counts = {family.has_streams ? 1.0 : 0.0, kWidths.max / moe.width};
    moe.shared_width =
        moe.width * config.Integer("n_shared_experts", counts, family.defaults.shared_experts);
    moe.routing = ReadRouting(family.defaults.routing, config, moe);
    moe.has_router_bias = moe.routing.score != ExpertScore::kSoftmax;
  } else {
    const bool always = rule == MlpRule::kExperts && !family.renormalizing_needs_switch;
    moe.routing.renormalizes = always || config.Flag("norm_topk_prob");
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
  const int main_layers = layers - (model.has_prediction_block() ? 1 : 0);
  std::vector<bool> is_dense = ReadDenseLayers(family, config, main_layers);
  is_dense.resize(layers);  // an MTP block always has experts
  std::vector<std::optional<MoeSpec>> specs(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (moe.experts > 0 && !is_dense[layer]) specs[layer] = moe;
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
