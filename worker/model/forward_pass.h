// The layers of every family, written once for every device.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/model_description.h"
#include "kernels/device.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/health/pulse.h"
#include "worker/model/cache_storage.h"
#include "worker/model/expert_shard.h"
#include "worker/model/replicated_weights.h"
#include "worker/model/workspace.h"
#include "worker/scheduler/step_plan.h"

namespace conclave {

// What a rank keeps from one epoch to the next.
struct ResidentModel {
  const ModelDescription& description;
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
  StepShape Upload(const StepPlan& plan, int padded_rows, const Workspace& space, Device& device);

 private:
  std::vector<int32_t> padded_indices_;
  std::vector<SequenceRows> padded_sequences_;
};

// Queues the pass's layers, which leave their result in the workspace's residual rows. A rank with
// an empty plan takes the same path, and so serves its experts to the others. `pulse` beats after
// each layer.
absl::Status QueueLayers(StepShape shape, const ResidentModel& model, const Workspace& space,
                         ExpertExchange& exchange, Device& device, Pulse& pulse);

}  // namespace conclave
