// The layers of every family, written once for every device.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/device.h"
#include "model/model_description.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/health/pulse.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/cache_storage.h"
#include "worker/runner/replicated_weights.h"
#include "worker/runner/workspace.h"
#include "worker/weights/expert_shard.h"

namespace conclave::worker {

// What a rank keeps from one epoch to the next.
struct ResidentModel {
  const model::ModelDescription& description;
  ReplicatedWeights weights;
  ExpertShard experts;
  CacheStorage cache;
};

// All that the queued layers know of a step; the rest they read from device memory.
struct StepShape {
  Pass pass = Pass::kModel;
  int rows = 0;
  int sequences = 0;
};

// Sends the rows of plans to the device. Their page tables go to the CacheStorage.
class RowUploader {
 public:
  // Pads the plan to `padded_rows`, unless that is 0.
  StepShape Upload(const StepPlan& plan, int padded_rows, const Workspace& space,
                   kernels::Device& device);

 private:
  std::vector<int32_t> padded_indices_;
  std::vector<kernels::SequenceRows> padded_sequences_;
};

// Queues the pass's layers, which leave their result in the workspace's residual rows. A rank with
// an empty plan takes the same path, and so serves its experts to the others. `pulse` beats after
// each layer.
absl::Status QueueLayers(StepShape shape, const ResidentModel& model, const Workspace& space,
                         ExpertExchange& exchange, kernels::Device& device, Pulse& pulse);

}  // namespace conclave::worker
