#include "model/sublayers/linear_attention.h"

#include <algorithm>

#include <fmt/core.h>

#include "model/common/layer_lists.h"
#include "model/common/rope.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

constexpr std::string_view kLinearAttention = "linear_attention";

LinearAttentionSpec ReadDeltaNet(const Family& family, const Config& config) {
  LinearAttentionSpec spec = {
      .kind = family.linear,
      .key_heads = config.Integer("linear_num_key_heads", kHeads, 16),
      .value_heads = config.Integer("linear_num_value_heads", kHeads, 32),
      .key_size = config.Integer("linear_key_head_dim", kHeadSizes, 128),
      .value_size = config.Integer("linear_value_head_dim", kHeadSizes, 128),
      .taps = config.Integer("linear_conv_kernel_dim", kTaps, 4)};
  if (spec.value_heads % spec.key_heads != 0) {
    config.Reject("linear_num_key_heads",
                  fmt::format("a divisor of linear_num_value_heads ({})", spec.value_heads));
    spec.key_heads = spec.value_heads;
  }
  const std::string gate = config.Text("output_gate_type").value_or("silu");
  if (gate == "sigmoid") {
    spec.output_gate = GateFunction::kSigmoid;
  } else if (gate != "silu" && gate != "swish") {
    config.Refuse("output_gate_type", "silu or sigmoid");
  }
  return spec;
}

// The release has a section, which transformers reads into keys of its own.
LinearAttentionSpec ReadKda(const Config& config) {
  const Config section = config.Section("linear_attn_config");
  const auto read = [&](std::string_view key, std::string_view own, Range range, int fallback) {
    return section.Integer(key, range, config.Integer(own, range, fallback));
  };
  const int heads = read("num_heads", "linear_num_heads", kHeads, 64);
  const int size = read("head_dim", "linear_head_dim", kHeadSizes, 128);
  constexpr Range kBounds = {-60, -1e-3};
  constexpr double kUsualBound = -5;
  double bound = config.IsNull("linear_lower_bound") && section.empty()
                     ? 0
                     : config.OptionalNumber("linear_lower_bound", kBounds).value_or(kUsualBound);
  bound = section.OptionalNumber("gate_lower_bound", kBounds).value_or(bound);
  if (section.IsNull("gate_lower_bound")) bound = section.Flag("safe_gate", true) ? kUsualBound : 0;
  return {.kind = LinearKind::kKda,
          .key_heads = heads,
          .value_heads = heads,
          .key_size = size,
          .value_size = size,
          .taps = read("short_conv_kernel_size", "linear_conv_kernel_dim", kTaps, 4),
          .least_decay = static_cast<float>(bound),
          .output_gate = GateFunction::kSigmoid};
}

// Each key head's rows are its query, its key, its values and their gates; or its strengths and
// then its decays.
void DeclareInterleaved(const LinearAttentionSpec& spec, int hidden, TensorList& list) {
  const int heads = spec.key_heads;
  const int group = spec.value_heads / heads;
  const int key = spec.key_size;
  const int values = group * spec.value_size;
  const int stride = 2 * key + 2 * values;
  list.Matrix("qkv_and_gates", heads * stride, hidden, {"linear_attn.in_proj_qkvz"}).cuts = {
      Cut::Joining(
          "qkv",
          {{heads, 0, key, stride}, {heads, key, key, stride}, {heads, 2 * key, values, stride}}),
      Cut::Joining("output_gates", {{heads, 2 * key + values, values, stride}})};
  list.FloatMatrix("strengths_and_decays", 2 * spec.value_heads, hidden, {"linear_attn.in_proj_ba"})
      .cuts = {Cut::Joining("strengths", {{heads, 0, group, 2 * group}}),
               Cut::Joining("decays", {{heads, group, group, 2 * group}})};
}

void DeclareDeltaNet(const LinearAttentionSpec& spec, int hidden, TensorList& list) {
  const int convolved = 2 * spec.keys() + spec.values();
  if (spec.kind == LinearKind::kInterleavedDeltaNet) {
    DeclareInterleaved(spec, hidden, list);
  } else {
    list.Matrix("qkv", convolved, hidden, {"linear_attn.in_proj_qkv"});
    list.Matrix("output_gates", spec.values(), hidden, {"linear_attn.in_proj_z"});
    list.FloatMatrix("strengths", spec.value_heads, hidden, {"linear_attn.in_proj_b"});
    list.FloatMatrix("decays", spec.value_heads, hidden, {"linear_attn.in_proj_a"});
  }
  list.Add("qkv_taps", TensorKind::kTaps, convolved, spec.taps, {"linear_attn.conv1d.weight"});
  list.Vector("log_rates", spec.value_heads, {"linear_attn.A_log"});
  list.Vector("decay_biases", spec.decays(), {"linear_attn.dt_bias"});
  // Unlike the family's other norms, it has no offset.
  list.Vector("output_norm", spec.value_size, {"linear_attn.norm.weight"});
  list.Matrix("o", hidden, spec.values(), {"linear_attn.out_proj"});
}

void DeclareKda(const LinearAttentionSpec& spec, int hidden, TensorList& list) {
  int section = 0;
  for (const auto& [role, width] : spec.Convolved()) {
    list.FloatMatrix(role, width, hidden, {fmt::format("self_attn.{}_proj", role)});
    list.Add(role + "_taps", TensorKind::kTaps, width, spec.taps,
             {fmt::format("self_attn.{}_conv1d.weight", role)})
        .fused = {"self_attn.conv1d.weight", /*sections=*/3, section++};
  }
  list.FloatMatrix("strengths", spec.value_heads, hidden, {"self_attn.b_proj"});
  list.FloatMatrix("decays_down", spec.key_size, hidden,
                   {"self_attn.f_a_proj", "self_attn.forget_gate.f_a_proj"});
  list.FloatMatrix("decays", spec.decays(), spec.key_size,
                   {"self_attn.f_b_proj", "self_attn.forget_gate.f_b_proj"});
  list.FloatMatrix("output_gates_down", spec.key_size, hidden, {"self_attn.g_a_proj"});
  list.FloatMatrix("output_gates", spec.values(), spec.key_size, {"self_attn.g_b_proj"});
  list.Vector("log_rates", spec.value_heads, {"self_attn.A_log", "self_attn.forget_gate.A_log"});
  list.Vector("decay_biases", spec.decays(),
              {"self_attn.dt_bias", "self_attn.forget_gate.dt_bias"});
  list.Norm("output_norm", spec.value_size, {"self_attn.o_norm"});
  list.FloatMatrix("o", hidden, spec.values(), {"self_attn.o_proj"});
}

}  // namespace

std::vector<std::optional<LinearAttentionSpec>> LinearAttentionSpec::Read(const Family& family,
                                                                          const Config& config,
                                                                          int layers) {
  std::vector<std::optional<LinearAttentionSpec>> specs(layers);
  if (family.linear == LinearKind::kNone) return specs;
  const bool is_kda = family.linear == LinearKind::kKda;
  const LinearAttentionSpec spec = is_kda ? ReadKda(config) : ReadDeltaNet(family, config);
  if (int64_t{spec.values()} * spec.key_size > kMaxStateValues) {
    config.Refuse(
        is_kda ? "linear_attn_config" : "linear_num_value_heads",
        fmt::format("sizes that give a layer's state at most {} values", kMaxStateValues));
    return specs;
  }
  const int period = config.Integer("full_attention_interval", kLayers, 4);
  const std::vector<std::string> types = ReadLayerList(
      config, "layer_types", layers,
      {kLinearAttention, kFullAttention, "qwen_sparse_attention", "deepseek_sparse_attention"},
      [&](int layer) { return (layer + 1) % period != 0 ? kLinearAttention : kFullAttention; });
  if (std::ranges::count(types, kLinearAttention) == layers) {
    config.Refuse("layer_types", "at least one layer with full_attention");
  }
  for (int layer = 0; layer < layers; ++layer) {
    if (types[layer] == kLinearAttention) specs[layer] = spec;
  }
  return specs;
}

std::vector<std::pair<std::string, int>> LinearAttentionSpec::Convolved() const {
  if (is_kda()) return {{"q", keys()}, {"k", keys()}, {"v", values()}};
  return {{"qkv", 2 * keys() + values()}};
}

void LinearAttentionSpec::Declare(const ModelBasics& model, TensorList& list) const {
  is_kda() ? DeclareKda(*this, model.hidden_size, list)
           : DeclareDeltaNet(*this, model.hidden_size, list);
}

std::vector<StoreSpec> LinearAttentionSpec::Stores(Encoding /*encoding*/) const {
  // A token reads the state of the run before its own.
  std::vector stores = {
      StoreSpec::Carried("states", values() * key_size, 2 * kTokensPerState, kTokensPerState),
      StoreSpec::Carried("replay", keys() + values() + decays() + value_heads, kTokensPerState,
                         kTokensPerState)};
  stores.front().tokens_per_row = kTokensPerState;
  stores.front().is_state = true;
  for (const auto& [role, width] : Convolved()) {
    stores.push_back(StoreSpec::Carried(role, width, taps, 1));
  }
  return stores;
}

}  // namespace conclave::model
