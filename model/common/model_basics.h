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

// Hyper-connections (mHC): the residual is several streams, which each sublayer reads, mixes and
// adds to.
struct StreamSpec {
  int count = 0;  // 0 for an ordinary residual
  int iterations = 0;
  float epsilon = 0;
};

// A multi-token prediction (MTP) block is a layer whose input joins a position's final state with
// the next token's embedding, each after a norm. Its output predicts the token after that.
enum class PredictionBlock : uint8_t {
  kNone,
  kConcatenated,     // one matrix takes both, and the state is the one after the final norm
  kSummedInStreams,  // each has a matrix, and the state is all the streams after the last layer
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
  // The 16-bit type that the model's activations are known to fit in.
  Encoding narrow_type = Encoding::kBfloat16;
  // Trained keys have biases that dwarf the rest of them, which FP8's three mantissa bits then lose
  // at any scale.
  bool has_outlier_keys = false;
  std::vector<RopeSpec> ropes;
  TensorNames names;
  // If there is one, it is the last of the layers.
  PredictionBlock prediction_block = PredictionBlock::kNone;

  bool has_prediction_block() const { return prediction_block != PredictionBlock::kNone; }
};

}  // namespace conclave::model
