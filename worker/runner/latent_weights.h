// The weights of latent attention, between the input's norm and the output's projection.
#pragma once

#include <cstdint>

#include <absl/status/status.h>

#include "checkpoint/checkpoint.h"
#include "kernels/operands.h"

namespace conclave::worker {

class WeightLoader;

struct CompressorWeights {
  kernels::Matrix values;
  kernels::Matrix gates;
  const float* position_bias = nullptr;
  kernels::Norm norm;
};

// What a layer does not have is null.
struct LatentWeights {
  kernels::Matrix query_down;
  kernels::Norm query_down_norm;
  kernels::Matrix query;  // of the bottleneck, or else of the input
  kernels::Matrix latent;
  kernels::Norm latent_norm;
  // Tables in device memory. The first has the transpose of each head's keys, which takes its query
  // to the latent. The second has each head's values, or each output group's projection.
  const kernels::Matrix* to_latent = nullptr;
  const kernels::Matrix* from_latent = nullptr;

  const float* sinks = nullptr;
  CompressorWeights entries;
  CompressorWeights index_keys;
  kernels::Matrix index_query;
  kernels::Matrix index_weights;
};

// `weights` is complete after the loader's LoadQueued, and must not move until then. Quantized keys
// cannot be transposed, so they are decoded: to float32 if the cache is, and else to bfloat16.
absl::Status LoadLatentWeights(int layer, Encoding cache_encoding, WeightLoader& loader,
                               LatentWeights& weights);

// How much that decoding adds to the checkpoint's own size.
uint64_t BytesAddedByDecoding(const checkpoint::Checkpoint& checkpoint, Encoding cache_encoding);

}  // namespace conclave::worker
