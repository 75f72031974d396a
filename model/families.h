// The model families, as data: what their configs leave unsaid, and what they call their tensors.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/layer_math.h"
#include "model/config.h"
#include "model/model_description.h"

namespace conclave::model {

// The values that transformers assumes for settings that a config leaves out.
struct FamilyDefaults {
  int vocabulary_size = 32000;
  int hidden_size = 4096;
  int layers = 32;
  int heads = 32;
  int kv_heads = 0;     // 0 means as many as heads
  int head_size = 0;    // 0 means hidden_size / heads
  int dense_width = 0;  // 0 if the family has no dense layers
  int experts = 0;
  int experts_per_token = 0;
  int expert_width = 0;
  int max_positions = 2048;
  int window = 0;
  int full_attention_layers = 0;
  double norm_epsilon = 1e-6;
  double rope_base = 1e4;
  double local_rope_base = 0;  // of sliding layers; 0 if they rotate like the others
  double rotated_share = 1;
  double query_scalar = 0;  // `query_pre_attn_scalar`; 0 if the family has no such setting
  std::string_view activation = "silu";
  bool has_biases = false;
  bool ties_head = false;
  // These are for MlpRule::kSharedAndRouted.
  int leading_dense_layers = 1;
  int shared_experts = 1;
  RoutingRule routing = {.score = ExpertScore::kSigmoid, .renormalizes = true};
};

enum class AttentionRule : uint8_t {
  kGrouped,
  kExpanded,    // see ExpansionSpec
  kCompressed,  // see CompressionSpec
};

// Which layers `sliding_window` applies to.
enum class WindowRule : uint8_t {
  kNoLayer,
  kEveryLayer,
  kByLayerType,  // `layer_types`, or else all but the first `max_window_layers`
  kByPattern,    // `layer_types`, or else all but every `sliding_window_pattern`th
};

// Which of attention's projections have biases.
enum class BiasRule : uint8_t {
  kNone,
  kAllIfSet,     // `attention_bias`
  kInputsIfSet,  // the same, but never the output's
  kInputs,
};

enum class MlpRule : uint8_t {
  kDense,
  kExperts,  // in every layer, renormalised, and `intermediate_size` wide
  kMixed,    // as `mlp_only_layers`, `decoder_sparse_step` and `norm_topk_prob` say
  // After `first_k_dense_replace` layers: shared experts, and a router with groups.
  kSharedAndRouted,
};

// What a config calls a family.
struct FamilyLabel {
  std::string_view architecture;  // these are empty where transformers has no such class
  std::string_view model_type;
};

// The names of a layer's norms. Those on the outputs are empty in a family that has none.
struct NormNames {
  std::string_view attention = "input_layernorm";
  std::string_view attention_output;
  std::string_view mlp = "post_attention_layernorm";
  std::string_view mlp_output;
};

// One way to name a layer's experts. Each is `prefix` + number + "." + a projection; or, when
// fused, all are stacked in `prefix` + a projection, with gate's rows and then up's in `gate`.
struct ExpertNames {
  std::string_view prefix;
  std::string_view gate;
  std::string_view up;  // empty when fused
  std::string_view down;

  bool is_fused() const { return up.empty(); }
};

struct Family {
  std::string_view name;
  FamilyLabel text_only;
  FamilyLabel multimodal;
  std::string_view derived_model_type;  // of a model that keeps this family's architecture
  FamilyDefaults defaults;

  AttentionRule attention_rule = AttentionRule::kGrouped;
  WindowRule window_rule = WindowRule::kNoLayer;
  bool window_needs_switch = false;  // `use_sliding_window`
  bool normalizes_heads = false;
  bool head_norm_needs_switch = false;  // `use_qk_norm`
  BiasRule bias_rule = BiasRule::kNone;
  bool may_rotate_part = false;  // `partial_rotary_factor`
  RotaryPairing pairing = RotaryPairing::kHalves;

  bool has_multipliers = false;   // on the embedding, the scores, the residual and the logits
  bool scales_embedding = false;  // by the square root of its width
  float norm_offset = 0;
  bool has_streams = false;  // hyper-connections
  NormNames norm_names;
  bool has_short_names = false;  // such as "layers.0.attn.wkv", under no prefix

  std::string_view activation_key = "hidden_act";
  bool fuses_gate_and_up = false;   // in a dense MLP, as released; the tensors decide
  bool limits_gate = false;         // `swiglu_limit`
  bool may_route_by_token = false;  // `num_hash_layers` or `mlp_layer_types`
  MlpRule mlp_rule = MlpRule::kDense;
  // Names within a layer. The tensors choose among them, and the first is the original one.
  std::span<const std::string_view> router_names;
  std::span<const ExpertNames> expert_names;
  PredictionBlock prediction_block = PredictionBlock::kNone;
};

std::span<const Family> AllFamilies();

}  // namespace conclave::model
