// The settings that all of a model's layers share.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/encoding.h"
#include "base/layer_math.h"
#include "model/common/declarations.h"

namespace conclave::model {

// A rotary embedding (RoPE), with any scaling already applied. It may cover only the start of a
// head.
struct RopeSpec {
  std::vector<float> inverse_frequencies;  // one for each rotated pair of channels
  float scale = 1;                         // multiplies the cosines and sines
  RotaryPairing pairing = RotaryPairing::kHalves;

  bool operator==(const RopeSpec&) const = default;
};

// In place of an index into ModelBasics::ropes.
inline constexpr int kNoRope = -1;

// How the residual is several streams, which each sublayer reads and adds to.
enum class StreamKind : uint8_t {
  kNone,
  // Hyper-connections (mHC), which also mix the streams. The head has one of its own.
  kHyper,
  // Each sublayer reads with the weights that the one before computed, and so does the head.
  kLagging,
  kMeanAtHead,  // the head reads their mean, and an MTP block has no streams
  kGated,       // Qwen3.8's: a gate for each value, in place of the usual norms
};

struct StreamSpec {
  StreamKind kind = StreamKind::kNone;
  int count = 0;  // 0 for an ordinary residual
  int iterations = 0;
  float epsilon = 0;
  int gate_rank = 0;
};

// The drafter that comes with a model. A multi-token prediction (MTP) block is a layer whose input
// joins a position's final state with the next token's embedding, each after a norm. Its output
// predicts the token after that.
enum class PredictionBlock : uint8_t {
  kNone,
  kConcatenated,     // one matrix takes both, and the state is the one after the final norm
  kSummedInStreams,  // each has a matrix, and the state is all the streams after the last layer
  kDspark,
};

// DSpark is a few layers, or stages, that draft a block of tokens at once. Their windows hold not
// their own rows, but a projection of the model's streams. A Markov head then adds to each row's
// logits according to the token before.
struct DsparkSpec {
  int stages = 0;
  int block_rows = 0;
  int noise_token = 0;  // fills a block after its first row
  int markov_rank = 0;
  // The layers whose inputs are projected, in order. One past the last stands for its output.
  std::vector<int> taps;
};

// Where a drafter's tensors are.
enum class BlockPlace : uint8_t {
  kAfterLayers,  // as one more layer
  kNumbered,     // "mtp.0.", and so on for further stages
  kModule,       // "mtp.", with its layer in "mtp.layers.0."
};

// What one layer's indexer chooses for later layers too, for each row.
struct SharedChoices {
  int entries = 0;
  int candidate_blocks = 0;
};

// A model's last layers may keep nothing but sliding windows. They then need to run only on the
// `reach` tokens before a row whose logits are wanted, or before a point where windows are saved.
struct LateLayers {
  int first = 0;
  int reach = 0;  // 0 if every layer needs every token
};

inline constexpr auto kUsualMlpNames = std::to_array<MlpNames>({
    {"mlp.", "gate_proj", "up_proj", "down_proj"},
    {"mlp.", "gate_up_proj", "", "down_proj"},
});
inline constexpr auto kUsualSharedExpertNames = std::to_array<MlpNames>({
    {"mlp.shared_experts.", "gate_proj", "up_proj", "down_proj"},
    {"mlp.shared_experts.", "gate_up_proj", "", "down_proj"},
});
inline constexpr auto kUsualExpertNames = std::to_array<MlpNames>({
    {"mlp.experts.", "gate_proj", "up_proj", "down_proj"},
    {"mlp.experts.", "gate_up_proj", "", "down_proj"},
});

// The names that differ between families with the same sublayers.
struct TensorNames {
  Spellings embedding = {"embed_tokens"};
  Spellings head = {"lm_head"};
  Spellings attention_norm = {"input_layernorm"};
  Spellings attention_output_norm;  // a family has the norms on outputs only if it names them
  Spellings mlp_norm = {"post_attention_layernorm"};
  Spellings mlp_output_norm;
  Spellings router = {"mlp.gate"};
  Spellings router_bias = {"mlp.gate.e_score_correction_bias"};
  std::span<const MlpNames> dense_mlp = kUsualMlpNames;
  std::span<const MlpNames> shared_experts = kUsualSharedExpertNames;
  std::span<const MlpNames> experts = kUsualExpertNames;
  bool usually_lack_prefix = false;  // "layers.0." rather than "model.layers.0."
  BlockPlace block_place = BlockPlace::kAfterLayers;
};

struct ModelBasics {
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
  float logit_cap = 0;         // unless it is 0, a logit x becomes cap * tanh(x / cap)
  bool scales_layers = false;  // whether each layer ends by multiplying the residual by a weight
  // The 16-bit type that the model's activations are known to fit in.
  Encoding narrow_type = Encoding::kBfloat16;
  // Trained keys have biases that dwarf the rest of them, which FP8's three mantissa bits then lose
  // at any scale.
  bool has_outlier_keys = false;
  std::vector<RopeSpec> ropes;
  TensorNames names;
  SharedChoices shared_choices;
  LateLayers late_layers;
  // Unless this is 0, Engram gives tokens that normalise alike one id, of which there are so many.
  int engram_ids = 0;
  // If there is one, its layers are the last.
  PredictionBlock prediction_block = PredictionBlock::kNone;
  DsparkSpec dspark;

  bool has_prediction_block() const { return prediction_block != PredictionBlock::kNone; }
  bool has_dspark() const { return prediction_block == PredictionBlock::kDspark; }
  bool has_mtp_block() const { return has_prediction_block() && !has_dspark(); }
  // How many tokens past its own position a cached row depends on: an MTP block reads the next.
  int cache_lookahead() const { return has_mtp_block() ? 1 : 0; }
  StreamKind StreamsOf(bool drafter) const {
    return drafter && streams.kind == StreamKind::kMeanAtHead ? StreamKind::kNone : streams.kind;
  }
  int draft_layers() const { return has_dspark() ? dspark.stages : has_mtp_block() ? 1 : 0; }
};

}  // namespace conclave::model
