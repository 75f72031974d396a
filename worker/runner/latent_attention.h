// Latent attention, from a layer's normed input to the input of its output projection.
#pragma once

#include <cstddef>

#include "kernels/device.h"
#include "model/model_description.h"
#include "worker/runner/cache_storage.h"
#include "worker/runner/latent_weights.h"
#include "worker/runner/workspace.h"

namespace conclave::worker {

struct LatentLayer {
  const model::AttentionSpec& spec;
  const LatentWeights& weights;
  const LatentCaches& caches;
  // Of the layer's rope.
  const float* inverse_frequencies;
  kernels::Rows rotary_factors;
  RotaryPairing pairing;
};

// The result is in the workspace. The device must have latent operations.
kernels::Rows QueueLatentAttention(const LatentLayer& layer, kernels::Rows in,
                                   kernels::SequenceBatch batch, const Workspace& space,
                                   kernels::Device& device);

// What that needs of the workspace.
AttentionWidths LatentAttentionWidths(const model::AttentionSpec& spec);

}  // namespace conclave::worker
