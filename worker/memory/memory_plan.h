// How a rank divides its memory among weights, activations and KV cache. A worker follows the plan
// and `check` prints it, so the two cannot disagree.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "conclave/control/control.pb.h"
#include "worker/backend/memory_rules.h"
#include "worker/cache/cache_layout.h"
#include "worker/runner/layer_stack.h"

namespace conclave::worker {

// It is the same for all like ranks of a group, since any of them may be given the most experts.
struct MemoryPlan {
  ExchangeLimits step;  // the largest that a step can be
  // For the activations, the logits, the exchange, the page tables and fixed state.
  uint64_t working_bytes = 0;
  size_t table_blocks = 0;  // how many blocks the sequences of a step may list in all
  int max_sequences = 0;    // fewer than were asked for, if their fixed state does not fit
  int spare_ranks = 0;      // how many the group can lose, with room for their experts
  CacheLayout cache;
  // An error says what does not fit even with the smallest step. The cache then has no pages.
  absl::StatusOr<int64_t> cache_tokens = 0;
};

// 0 for a dense model.
int LargestOverMoeLayers(const model::ModelDescription& model, int model::MoeSpec::* field);

// What the settings ask for, or else the device's default.
int WantedStepTokens(const control::EngineSettings& settings, const MemoryRules& rules);

class MemoryPlanner {
 public:
  // `checkpoint` must outlive the planner. No weight is read.
  explicit MemoryPlanner(const checkpoint::Checkpoint& checkpoint);

  const model::ModelDescription& model() const { return checkpoint_.model(); }

  // What the weights that every rank holds take once they are loaded.
  uint64_t ReplicatedBytes(Encoding cache_encoding) const;
  // The most bytes of routed experts that a rank holds when they are placed evenly. It is exact if
  // all experts have one size, and otherwise an upper bound.
  uint64_t FullestExpertShare(int group_size) const;

  // The most that a rank holds once its group has lost `lost` ranks, in whatever order.
  uint64_t ExpertBytesAfterLosing(int lost, int group_size) const;

  // The settings' cache type must be one that exists. Steps are made smaller if that lets the model
  // fit, since their size changes no token.
  MemoryPlan Plan(const control::EngineSettings& settings, const MemoryRules& rules) const;
  // What a plan with a cache takes, also once its group has lost a rank.
  uint64_t TotalBytes(const MemoryPlan& plan, int group_size) const;

 private:
  MemoryPlan ChooseStep(const control::EngineSettings& settings, const MemoryRules& rules) const;
  // With room for the experts of `spare_ranks`, which a group may be too small to lose.
  MemoryPlan PlanWith(int step_tokens, int spare_ranks, const control::EngineSettings& settings,
                      const MemoryRules& rules) const;

  const checkpoint::Checkpoint& checkpoint_;
  const LayerStack dry_layers_;
  // See ReplicatedWeights::BytesAddedByDecoding.
  const uint64_t added_as_float32_;
  const uint64_t added_as_bfloat16_;
  // For each MoE layer, entry n is the size of its n largest experts together.
  std::vector<std::vector<uint64_t>> largest_experts_;
};

}  // namespace conclave::worker
