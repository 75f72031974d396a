// A model family, as data: which sublayers it has, what its configs leave unsaid, and what it calls
// its tensors. docs/adding-a-family.md says how to write one.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/layer_math.h"
#include "model/common/model_basics.h"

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
  int gated_shared_width = 0;  // `shared_expert_intermediate_size`; 0 if there is no such expert
  int max_positions = 2048;
  int window = 0;
  int max_window_layers = 0;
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

// Each is a file in model/sublayers.
enum class AttentionKind : uint8_t {
  kGqa,
  kMla,
  kCompressed,
};

// Which layers `sliding_window` applies to.
enum class WindowRule : uint8_t {
  kNoLayer,
  kEveryLayer,
  kByLayerType,     // `layer_types`, or else all but the first `max_window_layers`
  kByPattern,       // `layer_types`, or else all but every `sliding_window_pattern`th
  kAlternating,     // `layer_types`, or else the even layers below `max_window_layers`
  kAllUnlessTyped,  // `layer_types`, or else all
};

// An RMS norm on the queries, and one on the keys.
enum class QkNorm : uint8_t {
  kNone,
  kEachHead,
  kAcrossHeads,
};

// Which of attention's projections have biases.
enum class BiasRule : uint8_t {
  kNone,
  kAllIfSet,     // if the family's `bias_key` says so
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

struct Family {
  std::string_view name;
  FamilyLabel text_only;
  FamilyLabel multimodal;
  FamilyLabel derived;  // of a text-only model that computes the same
  FamilyDefaults defaults;
  TensorNames names;

  AttentionKind attention = AttentionKind::kGqa;
  WindowRule window_rule = WindowRule::kNoLayer;
  bool window_needs_switch = false;  // `use_sliding_window`
  QkNorm qk_norm = QkNorm::kNone;
  bool qk_norm_needs_switch = false;  // `use_qk_norm`
  bool may_clip_qkv = false;          // `clip_qkv`, which is refused
  BiasRule bias_rule = BiasRule::kNone;
  std::string_view bias_key = "attention_bias";
  bool has_outlier_keys = false;                   // see ModelBasics
  bool may_rotate_part = false;                    // `partial_rotary_factor`
  RotaryPairing pairing = RotaryPairing::kHalves;  // RoPE's: NeoX style, or interleaved

  bool has_multipliers = false;   // on the embedding, the scores, the residual and the logits
  bool scales_embedding = false;  // by the square root of its width
  float norm_offset = 0;          // is added to every norm's stored weight
  bool has_streams = false;       // hyper-connections

  std::string_view activation_key = "hidden_act";
  bool limits_gate = false;         // `swiglu_limit`
  bool may_route_by_token = false;  // `num_hash_layers` or `mlp_layer_types`
  MlpRule mlp_rule = MlpRule::kDense;
  bool renormalizing_needs_switch = false;  // `norm_topk_prob`, under MlpRule::kExperts
  PredictionBlock prediction_block = PredictionBlock::kNone;
};

}  // namespace conclave::model
