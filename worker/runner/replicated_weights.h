// The weights that every rank holds: all but the routed experts.
#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/arena.h"
#include "kernels/device.h"
#include "kernels/latent_operations.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/latent_weights.h"

namespace conclave::worker {

struct Linear {
  kernels::Matrix weight;
  const float* bias = nullptr;
};

// What the model does not have is null.
struct AttentionWeights {
  kernels::HyperConnection connection;
  kernels::Norm input_norm;
  Linear query;
  Linear key;
  Linear value;
  Linear output;
  kernels::Norm query_norm;
  kernels::Norm key_norm;
  LatentWeights latent;
  kernels::Norm output_norm;
};

struct MlpWeights {
  kernels::HyperConnection connection;
  kernels::Norm input_norm;
  kernels::GatedMatrix w13;  // these two are a dense layer's MLP, or the shared experts
  kernels::Matrix w2;
  kernels::Norm output_norm;
  kernels::Matrix router;  // these three in an MoE layer
  const float* router_bias = nullptr;
  const int32_t* router_table = nullptr;
};

struct LayerWeights {
  AttentionWeights attention;
  MlpWeights mlp;
};

// What lies between the last layer and the head.
struct EndingWeights {
  kernels::HyperConnection connection;
  kernels::Norm norm;
};

// What a prediction block has beyond its layer.
struct BlockWeights {
  kernels::Norm token_norm;
  kernels::Norm state_norm;
  kernels::Matrix input;  // or else the next two
  kernels::Matrix token_input;
  kernels::Matrix state_input;
  EndingWeights ending;
};

struct ReplicatedWeights {
  kernels::Arena memory;
  kernels::Matrix embedding;
  EndingWeights ending;
  kernels::Matrix head;
  std::vector<const float*> inverse_frequencies;  // for each of the model's ropes
  std::vector<LayerWeights> layers;
  BlockWeights block;

  const EndingWeights& EndingOf(Pass pass) const {
    return pass == Pass::kModel ? ending : block.ending;
  }
};

// `cache_encoding` sets the precision of the weights that have to be decoded.
absl::StatusOr<ReplicatedWeights> LoadReplicatedWeights(const checkpoint::Checkpoint& checkpoint,
                                                        Encoding cache_encoding,
                                                        kernels::Device& device);

}  // namespace conclave::worker
