// Rotary embeddings: from either spelling of the config to inverse frequencies.
#pragma once

#include <string_view>

#include "model/common/config.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

inline constexpr std::string_view kFullAttention = "full_attention";
inline constexpr std::string_view kSlidingAttention = "sliding_attention";

struct RopeContext {
  std::string_view layer_type;  // one of those two, which may have settings of its own
  int head_size = 0;
  int max_positions = 0;
  bool scales_scores = false;  // whether the sublayer applies Rope::score_gain
};

struct Rope {
  RopeSpec spec;
  int max_positions = 0;  // above the context's when scaling stretches it
  double score_gain = 1;  // what DeepSeek V2 and V3 multiply their scores by, for all channels
};

// `max_position_embeddings`, before any scaling.
int ReadMaxPositions(const Family& family, const Config& config);
// Reports an odd or impossible number of rotary channels under `key`, and returns a usable one.
int CheckRotarySize(const Config& config, std::string_view key, int size, int most);

Rope ReadRope(const Family& family, const Config& config, const RopeContext& context);

inline constexpr std::string_view kWindowRope = "main";
inline constexpr std::string_view kCompressorRope = "compress";

// DeepSeek V4's, for a context whose layer type is one of those two and whose whole head rotates.
// Only the compressor's is scaled, and never in magnitude.
Rope ReadCompressedRope(const Config& config, const RopeContext& context);

// Returns its index among the model's ropes, and extends the model's context to its own.
int AddRope(const Rope& rope, ModelBasics& model);

}  // namespace conclave::model
