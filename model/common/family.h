// A model family, as data: which sublayers it has, what its configs leave unsaid, and what it calls
// its tensors. docs/adding-a-family.md says how to write one.
#pragma once

#include <cstdint>
#include <span>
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
  int window_period = 6;  // `sliding_window_pattern`
  double norm_epsilon = 1e-6;
  double rope_base = 1e4;
  double local_rope_base = 0;  // of sliding layers; 0 if they rotate like the others
  double rotated_share = 1;
  double query_scalar = 0;  // `query_pre_attn_scalar`; 0 if the family has no such setting
  std::string_view activation = "silu";
  bool has_biases = false;
  bool ties_head = false;
  bool renormalizes = false;  // `norm_topk_prob`, under MlpRule::kMixed
  double gate_limit = 0;      // `swiglu_limit`; 0 if the family has no such setting
  // These are for MLA.
  int query_rank = 1536;
  int key_size = 128;
  int rotary_size = 64;
  int value_size = 128;
  int index_heads = 64;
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
  kSharedCompressed,  // the same sublayer, with entries that several layers read
};

// The indexer of GQA or MLA, which makes it sparse.
enum class IndexerKind : uint8_t {
  kNone,
  kDeepseek,    // a key for each token, rotated in halves
  kGlm,         // likewise, in pairs, and layers may reuse an earlier one's choice
  kPooledGlm,   // as that, but a key for each pool of tokens, by a softmax, and no RoPE
  kPooledQwen,  // a key for each pool, by its mean
};

// What takes the place of attention in most layers of a hybrid.
enum class LinearKind : uint8_t {
  kNone,
  kDeltaNet,
  kInterleavedDeltaNet,  // its projections are fused, and ordered by key head
  kKda,
};

// A table of hashed n-grams before some layers.
enum class NgramKind : uint8_t { kNone, kEngram, kPerLayerEmbedding };

// A setting of which only one value is implemented.
struct FixedSetting {
  std::string_view key;
  std::string_view value;  // as JSON. A list must hold nothing else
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
  kBesideDense,  // Gemma 4's: every layer is dense, and has experts too if `enable_moe_block`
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
  bool has_rotary_dim = false;                     // which then takes precedence
  bool needs_rope_settings = false;                // whether transformers' defaults are not plain
  RotaryPairing pairing = RotaryPairing::kHalves;  // RoPE's: NeoX style, or interleaved
  bool has_sinks = false;
  bool gates_attention = false;  // `q_proj` also gives a gate for each of a head's outputs
  // Gemma 4's: values are normed, scores are not scaled, and full attention has sizes of its own.
  bool has_global_heads = false;
  bool latent_norms_follow_config = false;  // in their epsilon
  IndexerKind indexer = IndexerKind::kNone;
  LinearKind linear = LinearKind::kNone;
  NgramKind ngrams = NgramKind::kNone;

  bool has_multipliers = false;   // on the embedding, the scores, the residual and the logits
  bool scales_embedding = false;  // by the square root of its width
  bool scales_layers = false;     // `layer_scalar`
  bool may_cap_logits = false;    // `final_logit_softcapping`
  float norm_offset = 0;          // is added to every norm's stored weight
  StreamKind streams = StreamKind::kNone;

  std::string_view activation_key = "hidden_act";
  bool has_biased_experts = false;     // gpt-oss's: the router too, with Activation::kOffsetSwiglu
  bool may_route_by_token = false;     // `num_hash_layers` or `mlp_layer_types`
  bool may_list_dense_layers = false;  // `mlp_layer_types`
  MlpRule mlp_rule = MlpRule::kDense;
  bool renormalizing_needs_switch = false;  // `norm_topk_prob`, under MlpRule::kExperts
  bool scores_by_sigmoid = false;           // with a bias, under MlpRule::kExperts
  PredictionBlock prediction_block = PredictionBlock::kNone;
  bool may_have_dspark = false;  // in place of that
  std::span<const FixedSetting> fixed_settings;
};

}  // namespace conclave::model
