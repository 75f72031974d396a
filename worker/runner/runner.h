// Runs plans on one rank's device. It knows nothing of requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "worker/backend/backend.h"
#include "worker/cache/cache_storage.h"
#include "worker/health/pulse.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/layer_stack.h"
#include "worker/runner/output_head.h"
#include "worker/runner/step_graphs.h"
#include "worker/weights/expert_shard.h"

namespace conclave::worker {

class Runner {
 public:
  struct Sizes {
    WorkspaceLimits workspace;
    const CacheLayout& cache;
    size_t table_blocks = 0;  // how many blocks the sequences of a step may list in all
  };

  // Checks the device, allocates the KV cache, and loads all weights but the routed experts. The
  // first three arguments must outlive the runner. `pulse` beats after each layer.
  static absl::StatusOr<std::unique_ptr<Runner>> Load(const checkpoint::Checkpoint& checkpoint,
                                                      Backend& backend, Pulse& pulse,
                                                      const Sizes& sizes);

  ExpertShard& experts() { return experts_; }

  // A pass is these five calls, in order; a draft pass keeps the model's page tables. Only Wait
  // waits for the device, so the next step's tables may follow QueueOutputs.
  void SetPageTables(const StepPlan& plan) { cache_.SetPageTables(plan.page_tables); }
  // `headers` are those that opened the step.
  void BeginPass(const StepPlan& plan, std::span<const StepHeader> headers, StepGraphs& graphs);
  absl::Status QueueLayers(StepGraphs& graphs);
  // Queues the head and the sampling. `result` is valid after Wait.
  void QueueOutputs(const StepPlan& plan, StepResult& result);
  absl::Status Wait() { return device_.Synchronize(); }

  // All five.
  absl::Status RunPass(const StepPlan& plan, std::span<const StepHeader> headers,
                       StepGraphs& graphs, StepResult& result);

  // Of the latest pass that ran the layer: where each expert's rows start, and the last one's end.
  // It is empty for a dense layer.
  std::span<const int32_t> ExpertOffsets(int layer) const;

 private:
  Runner(const checkpoint::Checkpoint& checkpoint, Backend& backend, Pulse& pulse,
         CacheStorage cache, ReplicatedWeights weights);

  kernels::Device& device_;
  const bool is_asynchronous_;
  Pulse& pulse_;
  CacheStorage cache_;
  ExpertShard experts_;
  const LayerStack layers_;
  // Set by Load, and never empty afterwards.
  std::optional<Workspace> workspace_;
  std::optional<OutputHead> head_;

  // Of the latest pass that was begun.
  std::vector<StepHeader> headers_;
  PassShape shape_;
  std::vector<int32_t> expert_offsets_;
};

}  // namespace conclave::worker
