// The variants of a layer's arithmetic, which a model names and the kernels implement.
#pragma once

#include <cstdint>

namespace conclave {

// What an MLP applies to its gate: SwiGLU or GeGLU.
enum class Activation : uint8_t {
  kSilu,      // x / (1 + exp(-x))
  kGeluTanh,  // x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
  // gpt-oss's: x / (1 + exp(-1.702 x)), and the up projection is increased by 1.
  kOffsetSwiglu,
};

// What a gate's logit becomes before it multiplies a head.
enum class GateFunction : uint8_t { kSigmoid, kSilu };

// How a compressor joins a run of tokens, channel by channel.
enum class Pooling : uint8_t {
  kSoftmax,  // of their gates
  kMean,
  kLast,  // takes the last token alone
};

// RoPE: which two channels of a head make the j-th of its n rotated pairs.
enum class RotaryPairing : uint8_t {
  kHalves,       // j and n + j
  kInterleaved,  // 2j and 2j + 1
};

enum class ExpertScore : uint8_t {
  kSoftmax,         // over all experts. A group is ranked by its best expert
  kSigmoid,         // of each logit. A group is ranked by the sum of its best two
  kRootOfSoftplus,  // sqrt(log(1 + exp(logit))), with groups as for kSigmoid
};

inline constexpr int kMaxRoutingGroups = 32;

// An expert's selection score is its score, plus a bias if the router has one. By it, the best
// experts of the best groups are chosen, and each weighs `scale` times its score.
struct RoutingRule {
  ExpertScore score = ExpertScore::kSoftmax;
  bool renormalizes = false;  // whether the chosen scores are first divided by their sum
  float scale = 1;
  // Groups are equal runs of experts. Those that are kept hold enough experts for the choice.
  int groups = 1;
  int kept_groups = 1;
};

}  // namespace conclave
