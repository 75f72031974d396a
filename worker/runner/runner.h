// Runs plans on one rank's device. It knows nothing of requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "worker/backend/backend.h"
#include "worker/cache/cache_storage.h"
#include "worker/cache/slot_storage.h"
#include "worker/health/pulse.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/layer_stack.h"
#include "worker/runner/output_head.h"
#include "worker/runner/plan_sender.h"
#include "worker/runner/step_graphs.h"
#include "worker/weights/expert_shard.h"

namespace conclave::worker {

class Runner {
 public:
  struct Sizes {
    WorkspaceLimits workspace;
    const CacheLayout& cache;
    size_t table_blocks = 0;  // in all the slots' page tables together
    int slots = 1;
  };

  // Checks the device, allocates the KV cache, and loads all weights but the routed experts. The
  // first three arguments must outlive the runner. `pulse` beats after each layer.
  static absl::StatusOr<std::unique_ptr<Runner>> Load(const checkpoint::Checkpoint& checkpoint,
                                                      Backend& backend, Pulse& pulse,
                                                      const Sizes& sizes);

  ExpertShard& experts() { return experts_; }
  const CacheStorage& cache() const { return cache_; }

  // Queues a whole step: the model's pass, and its drafter's, which draft `depth` tokens.
  // `headers` are those that opened the step. It does not wait for the device, unless the exchange
  // does or a graph is recorded. `passes` must stay in place until the device has handed its
  // downloads over.
  absl::Status QueueStep(const StepPlan& plan, int depth, std::span<const StepHeader> headers,
                         StepGraphs& graphs, std::vector<PassResult>& passes);

  // That is the first of these, which returns the number of passes, and the second for each.
  int BeginStep(const StepPlan& plan, int depth, std::span<const StepHeader> headers);
  absl::Status QueuePass(int number, const Scoring& scoring, StepGraphs& graphs,
                         PassResult& result);

  // Visits each MoE layer that each pass ran, with where each expert's rows start, and the last
  // one's end.
  void ForEachExpertLayer(std::span<const PassResult> passes,
                          absl::FunctionRef<void(int, std::span<const int32_t>)> visit) const;

 private:
  Runner(const checkpoint::Checkpoint& checkpoint, Backend& backend, Pulse& pulse,
         CacheStorage cache, SlotStorage slots, ReplicatedWeights weights);

  void PlanLateLayers(const StepPlan& plan);
  // Begins the pass with the graphs, if it has layers.
  PassShape ShapePass(Pass pass, StepGraphs& graphs);
  // The layers that the pass runs: [first, end).
  std::pair<int, int> LayersOf(Pass pass) const;
  void DownloadExpertOffsets(Pass pass, std::vector<int32_t>& offsets);

  kernels::Device& device_;
  Pulse& pulse_;
  CacheStorage cache_;
  SlotStorage slots_;
  ExpertShard experts_;
  const LayerStack layers_;
  // Set by Load, and never empty afterwards.
  std::optional<Workspace> workspace_;
  std::optional<OutputHead> head_;
  std::optional<PlanSender> sender_;

  // Of the latest step that was begun.
  kernels::PlannedStep step_;
  std::vector<kernels::SequenceRows> chunks_;
  std::vector<StepHeader> headers_;
  std::vector<StepHeader> late_headers_;
  std::optional<LateShape> late_;
};

}  // namespace conclave::worker
