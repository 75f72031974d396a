// Operations on each row alone that only some families need: norms of heads, and gates. Their
// contract is that of kernels/device.h.
#pragma once

#include <cstdint>

#include "base/layer_math.h"
#include "kernels/host_device.h"
#include "kernels/latent_operations.h"
#include "kernels/operands.h"

namespace conclave::kernels {

// For each head of a row: out = (normed in * weight + bias) * function(gate). Any part may be null.
struct HeadNorm {
  enum class Kind : uint8_t {
    kNone,
    kRms,
    kLayer,  // LayerNorm: the mean is subtracted first
  };

  int head_size = 0;
  Kind kind = Kind::kRms;
  Norm norm;
  const float* bias = nullptr;
  bool spans_row = false;  // whether each head has weights and biases of its own
  Rows gates;              // of the input's shape
  GateFunction function = GateFunction::kSigmoid;
};

// A function of one value.
struct ValueMap {
  enum class Kind : uint8_t {
    kSilu,
    kSoftCap,  // cap * tanh(x / cap)
    kTimes,    // *factor * x
  };

  Kind kind = Kind::kSilu;
  float cap = 0;
  const float* factor = nullptr;
};

// Channel c of a run becomes weights[c] times channel sources[c], or 0 if that is negative.
struct ChannelSources {
  const int32_t* sources = nullptr;
  const float* weights = nullptr;  // for the first `weighted` channels; the others' are 1
  int weighted = 0;

  template <typename Values>
  CONCLAVE_HOST_DEVICE float ValueOf(Values run, int channel) const {
    const int source = sources[channel];
    return source < 0 ? 0 : run[source] * (channel < weighted ? weights[channel] : 1);
  }
};

// How much of a token's n-gram value each residual stream takes. With both the stream and its key
// RMS-normed, s is the sum of stream * stream_weights * key * key_weights, over the root of their
// width. The stream then gains sigmoid(sign(s) * sqrt(max(|s|, 1e-6))) * value.
struct NgramGate {
  Rows keys;  // one for each stream, end to end
  Rows values;
  const float* stream_weights = nullptr;  // [streams, width]
  const float* key_weights = nullptr;
  float epsilon = 0;
};

// Qwen3.8's connection to its streams, after its projections.
struct GatedStreams {
  Rows normed;
  Rows gates;       // a logit for each of their values
  Rows injections;  // float32, a logit for each stream; null before the output head
};

class GateOperations {
 public:
  virtual ~GateOperations() = default;

  // `out` may be `in`.
  virtual void NormAndGate(Rows in, const HeadNorm& norm, Rows out) = 0;
  // In place.
  virtual void MapValues(Rows rows, ValueMap map) = 0;
  // `counts.width` is that of the runs in `to`.
  virtual void GatherChannels(Runs from, RunCounts counts, ChannelSources channels, Runs to) = 0;
  // Unless its data is null, `added` also gets what the streams gain. Both are float32.
  virtual void AddNgramValues(const NgramGate& gate, Rows streams, Rows added) = 0;
  // out = the mean over the streams of normed * sigmoid(gate). With injections, `returns` gets what
  // makes WriteStreams add 2 sigmoid(injection i) times its input to stream i, and mix nothing.
  virtual void ReadGatedStreams(const GatedStreams& streams, Rows returns, Rows out) = 0;
};

}  // namespace conclave::kernels
