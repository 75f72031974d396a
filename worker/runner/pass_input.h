// What a pass does before its first layer.
#pragma once

#include <cstddef>

#include "kernels/device.h"
#include "model/model_description.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/replicated_weights.h"
#include "worker/runner/workspace.h"

namespace conclave::worker {

// How many floats of Workspace::block_scratch a row takes; 0 without a prediction block.
size_t BlockScratchWidth(const model::ModelDescription& model);

// Fills `rows` rows of the residual, or of its streams, from the workspace's tokens. A prediction
// block joins each token with the state that the previous pass left in the row's state_rows.
void QueuePassInput(Pass pass, int rows, const model::ModelDescription& model,
                    const ReplicatedWeights& weights, const Workspace& space,
                    kernels::Device& device);

}  // namespace conclave::worker
