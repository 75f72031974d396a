// What a model computes, as data. A family fills this in from config.json, and the worker's shared
// layers run it without knowing the family.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/encoding.h"
#include "base/layer_math.h"

namespace conclave::model {

// A rotary embedding, with any scaling already applied. It may cover only the start of a head.
struct RopeSpec {
  std::vector<float> inverse_frequencies;  // one for each rotated pair of channels
  float scale = 1;                         // multiplies the cosines and sines
  RotaryPairing pairing = RotaryPairing::kHalves;

  bool operator==(const RopeSpec&) const = default;
};

// DeepSeek V2 and V3: each head's key and value are linear in the part of a row before its rotary
// channels, and those end every head's key.
struct ExpansionSpec {
  int key_size = 0;  // without the rotary channels
  int value_size = 0;
};

// Chooses the compressed entries that a token attends to, by keys that are compressed like them.
struct IndexerSpec {
  int heads = 0;  // 0 in a layer without one, whose tokens see all entries
  int head_size = 0;
  int chosen_entries = 0;
};

// DeepSeek V4: a row is both key and value. Beyond its window a token sees compressed entries.
struct CompressionSpec {
  int ratio = 0;  // tokens to an entry, a power of two; 0 in a layer that has only its window
  IndexerSpec indexer;
  // The heads' outputs are cut into groups, and each is projected to `output_rank` on its own.
  int output_groups = 0;
  int output_rank = 0;

  // How many runs of `ratio` tokens an entry draws on.
  int runs_per_entry() const { return indexer.heads > 0 ? 2 : 1; }
};

// Attention that caches one row for each position, which all heads share.
struct LatentSpec {
  int query_rank = 0;   // of the bottleneck before the queries; 0 if there is none
  int rotary_size = 0;  // how many of a row's last channels are rotated
  float norm_epsilon = 0;
  std::variant<ExpansionSpec, CompressionSpec> form;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float score_scale = 1;
  int window = 0;                 // how many positions a token sees, itself included; 0 means all
  int rope = 0;                   // an index into ModelDescription::ropes
  bool normalizes_heads = false;  // an RMS norm on each query and key head
  bool has_biases = false;        // on the queries, keys and values
  bool has_output_bias = false;
  bool normalizes_output = false;  // an RMS norm on what is added to the residual
  // With this, there is one key head, and `head_size` is the width of its row.
  std::optional<LatentSpec> latent;

  // Null for attention of another form.
  const ExpansionSpec* expansion() const {
    return latent ? std::get_if<ExpansionSpec>(&latent->form) : nullptr;
  }
  const CompressionSpec* compression() const {
    return latent ? std::get_if<CompressionSpec>(&latent->form) : nullptr;
  }
};

struct DenseMlpSpec {
  int width = 0;
  bool normalizes_output = false;
};

struct MoeSpec {
  int experts = 0;
  int experts_per_token = 0;
  int width = 0;
  int shared_width = 0;  // of all shared experts together; 0 if there are none
  RoutingRule routing;
  bool has_router_bias = false;
  bool routes_by_token = false;  // a table gives each token's experts, and the router their weights
};

struct LayerSpec {
  AttentionSpec attention;
  std::variant<DenseMlpSpec, MoeSpec> mlp;

  // Null for a dense layer.
  const MoeSpec* moe() const { return std::get_if<MoeSpec>(&mlp); }
  // Of the MLP that every token passes through: a dense layer's, or the shared experts. May be 0.
  int dense_width() const {
    return moe() != nullptr ? moe()->shared_width : std::get<DenseMlpSpec>(mlp).width;
  }
  bool normalizes_mlp_output() const {
    return moe() == nullptr && std::get<DenseMlpSpec>(mlp).normalizes_output;
  }
};

// Hyper-connections: the residual is several streams, which each sublayer reads, mixes and adds to.
struct StreamSpec {
  int count = 0;  // 0 for an ordinary residual
  int iterations = 0;
  float epsilon = 0;
};

// A multi-token prediction block is a layer whose input joins a position's final state with the
// next token's embedding, each after a norm. Its output predicts the token after that.
enum class PredictionBlock : uint8_t {
  kNone,
  kConcatenated,     // one matrix takes both, and the state is the one after the final norm
  kSummedInStreams,  // each has a matrix, and the state is all the streams after the last layer
};

struct ModelDescription {
  std::string family;  // for people, such as "Qwen3-MoE"
  int vocabulary_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  float norm_offset = 0;  // is added to every norm's stored weight
  Activation activation = Activation::kSilu;
  float gate_limit = 0;  // unless it is 0, it caps an MLP's gate and bounds its up projection
  StreamSpec streams;
  float embedding_scale = 1;
  float residual_scale = 1;  // multiplies what attention and the MLP add to the residual
  float logit_scale = 1;
  // The 16-bit type that the model's activations are known to fit in.
  Encoding narrow_type = Encoding::kBfloat16;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
  // If there is one, it is the last of `layers`.
  PredictionBlock prediction_block = PredictionBlock::kNone;

  bool has_prediction_block() const { return prediction_block != PredictionBlock::kNone; }
  int main_layers() const {
    return static_cast<int>(layers.size()) - (has_prediction_block() ? 1 : 0);
  }
};

// The part that a weight plays. model/weight_shapes.h says which a model has.
enum class Role : uint8_t {
  kEmbedding,
  kFinalNorm,
  kHead,
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kOutput,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kOutputBias,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutputNorm,
  kMlpNorm,
  kMlpOutputNorm,
  kRouter,
  kRouterBias,
  kRouterTable,
  kGate,
  kUp,
  kDown,

  // Latent attention.
  kQueryDown,
  kQueryDownNorm,
  kQueryUp,
  kLatent,
  kLatentNorm,
  kLatentUp,
  kSinks,
  kOutputDown,
  kEntryValues,
  kEntryGates,
  kEntryPositionBias,
  kEntryNorm,
  kIndexQuery,
  kIndexWeights,
  kIndexValues,
  kIndexGates,
  kIndexPositionBias,
  kIndexNorm,

  // Hyper-connections.
  kAttentionMix,
  kAttentionMixBases,
  kAttentionMixScales,
  kMlpMix,
  kMlpMixBases,
  kMlpMixScales,
  kHeadMix,
  kHeadMixBases,
  kHeadMixScales,

  // A prediction block, which also has its own of what lies before the head.
  kBlockTokenNorm,
  kBlockStateNorm,
  kBlockInput,
  kBlockTokenInput,
  kBlockStateInput,
};

// Names a weight whatever the checkpoint calls it. Without an expert, kGate, kUp and kDown are a
// dense layer's MLP, or an MoE layer's shared experts.
struct WeightId {
  static constexpr int kNone = -1;

  Role role = Role::kEmbedding;
  int layer = kNone;
  int expert = kNone;

  bool operator==(const WeightId&) const = default;
};

}  // namespace conclave::model
