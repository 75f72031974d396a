// What a rank keeps from one epoch to the next: its runner, with the weights and the KV cache, and
// its scheduler, with the sequences. StepLoop drives the two.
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
#include "worker/runner/runner.h"
#include "worker/scheduler/prefill_pace.h"
#include "worker/scheduler/scheduler.h"
#include "worker/tiers/page_mover.h"
#include "worker/tiers/tier_setup.h"

namespace conclave::worker {

class Engine {
 public:
  // Checks the device, sizes the cache to the back end's memory, and loads the replicated weights.
  // A model that cannot fit is refused before any of it is read. `watch` must outlive the engine.
  static absl::StatusOr<std::unique_ptr<Engine>> Load(
      const control::EngineSettings& settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
      std::unique_ptr<Backend> backend, StepWatch& watch, const Neighbours& neighbours = {});

  // Whether these settings are the engine's own, but for a max_model_len that it has room for. A
  // coordinator sends 0 until it has started, and from then on the length that it settled on.
  bool Suits(control::EngineSettings settings) const;

  // See ExpertShard::Hold.
  absl::Status HoldExperts(const Placement& placement, int rank,
                           const std::function<bool()>& interrupted) {
    return runner_->experts().Hold(placement, rank, interrupted);
  }
  // See ExpertShard::Expect.
  void ExpectExperts(const Placement& coming, int rank) { runner_->experts().Expect(coming, rank); }
  // Between steps: a turn of ExpertShard::DoChores, `rested` after the one before.
  absl::Status TendExperts(std::chrono::steady_clock::duration rested,
                           const std::function<bool()>& interrupted);
  const ExpertShard& experts() const { return runner_->experts(); }
  control::Prepared Describe() const;
  // Between steps. The group's may be smaller than this rank has room for.
  void LimitSteps(int tokens);

  // Takes note of a step that the whole group has finished, before it is committed.
  void OnStep(std::span<const StepHeader> headers, std::span<const PassResult> passes,
              std::chrono::steady_clock::duration time);
  // The scheduler's report, with what the engine knows of the latest step that was finished.
  std::optional<control::StepReport> TakeReport();

  // What has changed in the caches, or a first part of it. After RecountCaches, all that they hold.
  std::optional<control::CacheNews> TakeCacheNews();
  void RecountCaches();
  // `wake` may be null. It is called on other threads when the tiers have work for this one.
  void WakeWith(std::function<void()> wake);

  const control::EngineSettings& settings() const { return settings_; }
  int max_step_tokens() const { return max_step_tokens_; }
  ExchangeLimits LimitsInGroup(int group_size) const;
  const model::ModelDescription& model() const { return checkpoint_->model(); }
  const CacheLayout& cache_layout() const { return cache_layout_; }
  Backend& backend() { return *backend_; }
  StepWatch& watch() { return watch_; }
  Runner& runner() { return *runner_; }
  Scheduler& scheduler() { return *scheduler_; }
  // Null without lower tiers.
  PageMover* mover() { return mover_.get(); }

 private:
  Engine(control::EngineSettings settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
         std::unique_ptr<Backend> backend, MemoryPlan plan, StepWatch& watch);
  absl::Status Allocate();

  const control::EngineSettings settings_;
  const std::unique_ptr<checkpoint::Checkpoint> checkpoint_;
  const std::unique_ptr<Backend> backend_;
  StepWatch& watch_;
  const ExchangeLimits step_limits_;  // what there is room for
  int max_step_tokens_;
  const size_t table_blocks_;
  const int max_sequences_;
  const int spare_ranks_;
  const CacheLayout cache_layout_;
  const int64_t cache_tokens_;

  // Set by Allocate, and never empty afterwards.
  std::unique_ptr<Runner> runner_;
  std::optional<Scheduler> scheduler_;
  // These two are null unless the settings have offloading.
  std::unique_ptr<CacheTiers> tiers_;
  std::unique_ptr<PageMover> mover_;
  PrefillPace pace_{std::chrono::milliseconds(settings_.scheduling().max_prefill_stall_ms())};

  // Of the latest step that was finished.
  std::chrono::steady_clock::duration step_time_{};
  std::vector<int> active_experts_;  // in each MoE layer
};

}  // namespace conclave::worker
