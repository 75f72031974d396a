// One rank's share of the model, its cache and its sequences. All of it outlives an epoch.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "conclave/control/control.pb.h"
#include "worker/backend/backend.h"
#include "worker/cache/cache_layout.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/health/step_tally.h"
#include "worker/memory/memory_plan.h"
#include "worker/runner/forward_pass.h"
#include "worker/runner/output_head.h"
#include "worker/runner/step_graphs.h"
#include "worker/scheduler/prefill_pace.h"
#include "worker/scheduler/scheduler.h"

namespace conclave::worker {

class Engine {
 public:
  // Checks the device, sizes the cache to the back end's memory, and loads the replicated weights.
  // A model that cannot fit is refused before any of it is read. `watch` must outlive the engine.
  static absl::StatusOr<std::unique_ptr<Engine>> Load(
      const control::EngineSettings& settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
      std::unique_ptr<Backend> backend, StepWatch& watch);

  // Whether these settings are the engine's own, but for a max_model_len that it has room for. A
  // coordinator sends 0 until it has started, and from then on the length that it settled on.
  bool Suits(control::EngineSettings settings) const;

  // See ExpertShard::Hold.
  absl::Status HoldExperts(const Placement& placement, int rank,
                           const std::function<bool()>& interrupted) {
    return model_->experts.Hold(placement, rank, interrupted);
  }
  // See ExpertShard::Expect.
  void ExpectExperts(const Placement& coming, int rank) { model_->experts.Expect(coming, rank); }
  // Between steps: a turn of ExpertShard::DoChores, `rested` after the one before.
  absl::Status TendExperts(std::chrono::steady_clock::duration rested,
                           const std::function<bool()>& interrupted);
  const ExpertShard& experts() const { return model_->experts; }
  control::Prepared Describe() const;
  // Between steps. The group's may be smaller than this rank has room for.
  void LimitSteps(int tokens);

  // A step is these four calls, in order. `headers` opened it, and must stay valid until it is
  // finished. The next step may be begun, and its layers queued, before this one is committed.
  void BeginPass(const StepPlan& plan, std::span<const StepHeader> headers, StepGraphs& graphs);
  absl::Status QueueLayers(ExpertExchange& exchange, StepGraphs& graphs);
  // Samples for the scheduler's latest plan, waits for the device, and drafts for the next step. A
  // device that works on its own leaves time to plan ahead.
  absl::Status FinishStep(const StepPlan& plan, std::span<const StepHeader> headers,
                          ExpertExchange& exchange, StepGraphs& graphs);
  // Only if all of that succeeded.
  void Commit();

  // Between FinishStep and Commit: the rows of the next step, if they were planned ahead and still
  // hold. The commit then makes them the scheduler's latest plan.
  const StepPlan* TakeNextStep();

  // Runs one whole pass of a step and waits for it, but commits nothing.
  absl::Status RunPass(const StepPlan& plan, std::span<const StepHeader> headers,
                       ExpertExchange& exchange, StepGraphs& graphs, StepResult& result);

  // The scheduler's report, with what the engine knows of the latest step that was finished.
  const control::StepReport* TakeReport();

  const control::EngineSettings& settings() const { return settings_; }
  int max_step_tokens() const { return max_step_tokens_; }
  ExchangeLimits LimitsInGroup(int group_size) const;
  Backend& backend() { return *backend_; }
  StepWatch& watch() { return watch_; }
  Scheduler& scheduler() { return *scheduler_; }

 private:
  Engine(control::EngineSettings settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
         std::unique_ptr<Backend> backend, MemoryPlan plan, StepWatch& watch);
  absl::Status Allocate();
  // Queues the head, and the downloads into `result` and `expert_offsets_`.
  void QueueOutputs(const StepPlan& plan, StepResult& result);
  void TallyExperts(int layer);
  // Of the latest pass that ran the layer: where each expert's rows start, and the last one's end.
  std::span<const int32_t> ExpertOffsets(int layer) const;

  const control::EngineSettings settings_;
  const std::unique_ptr<checkpoint::Checkpoint> checkpoint_;
  const std::unique_ptr<Backend> backend_;
  kernels::Device& device_;
  StepWatch& watch_;
  const ExchangeLimits step_limits_;  // what there is room for
  int max_step_tokens_;
  const size_t table_blocks_;
  const int max_sequences_;
  const int spare_ranks_;
  const CacheLayout cache_layout_;
  const int64_t cache_tokens_;

  // Set by Allocate, and never empty afterwards.
  std::optional<ResidentModel> model_;
  std::optional<Workspace> workspace_;
  std::optional<OutputHead> head_;
  std::optional<Scheduler> scheduler_;
  PrefillPace pace_{std::chrono::milliseconds(settings_.scheduling().max_prefill_stall_ms())};

  // Of the latest pass that was begun.
  std::vector<StepHeader> pass_headers_;
  RowUploader uploader_;
  StepShape shape_;
  std::chrono::steady_clock::time_point step_start_;

  // Of the latest step that was finished.
  StepResult result_;
  Drafts drafts_;
  const StepPlan* ahead_ = nullptr;  // its page tables are on the device
  std::vector<int32_t> expert_offsets_;
  std::chrono::steady_clock::duration step_time_{};
};

}  // namespace conclave::worker
