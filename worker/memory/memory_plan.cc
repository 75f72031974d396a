#include "worker/memory/memory_plan.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "worker/cache/cache_budget.h"
#include "worker/runner/output_head.h"
#include "worker/runner/workspace.h"

namespace conclave::worker {
namespace {

// Below this, a step's activations are too few to matter.
constexpr int kSmallestStep = 16;

absl::StatusOr<uint64_t> WorkingBytes(const LayerStack& layers, const MemoryRules& rules,
                                      const ExchangeLimits& step) {
  ASSIGN_OR_RETURN(
      const Workspace space,
      Workspace::Allocate(layers, {step.max_rows, step.group_size, rules.activation_type},
                          kernels::Arena::Counter()));
  return space.memory.bytes() + OutputHead::Bytes(layers.model()) +
         (step.group_size > 1 ? rules.exchange_bytes(step) : 0);
}

// Fixed state may take half of the cache's room. More sequences could start in it, but they would
// evict every snapshot and then preempt each other, each time at the cost of a whole prompt.
int SequencesWithState(const CacheLayout& cache, int max_sequences, int max_step_tokens,
                       double room_bytes) {
  int sequences = max_sequences;
  while (sequences > 1 &&
         static_cast<double>(cache.FixedBytes(sequences, max_step_tokens)) > room_bytes / 2) {
    sequences -= DivideRoundingUp(sequences, 16);
  }
  return sequences;
}

}  // namespace

int LargestOverMoeLayers(const model::ModelDescription& model, int model::MoeSpec::* field) {
  int largest = 0;
  for (const model::LayerSpec& layer : model.layers) {
    if (layer.moe() != nullptr) largest = std::max(largest, layer.moe()->*field);
  }
  return largest;
}

int WantedStepTokens(const control::EngineSettings& settings, const MemoryRules& rules) {
  const int asked = settings.max_num_batched_tokens();
  return asked > 0 ? asked : rules.default_step_tokens(settings.expert_parallel_size());
}

MemoryPlanner::MemoryPlanner(const checkpoint::Checkpoint& checkpoint)
    : checkpoint_(checkpoint),
      dry_layers_(LayerStack::ForDryRun(checkpoint)),
      added_as_float32_(ReplicatedWeights::BytesAddedByDecoding(checkpoint, Encoding::kFloat32)),
      added_as_bfloat16_(ReplicatedWeights::BytesAddedByDecoding(checkpoint, Encoding::kBfloat16)) {
  const std::vector<model::LayerSpec>& layers = checkpoint.model().layers;
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    const model::MoeSpec* moe = layers[layer].moe();
    if (moe == nullptr) continue;
    std::vector<uint64_t> sizes(1 + moe->experts);
    for (int expert = 0; expert < moe->experts; ++expert) {
      for (const char* role : model::kMlpRoles) {
        sizes[1 + expert] += checkpoint.Format({role, layer, expert}).bytes();
      }
    }
    std::sort(sizes.begin() + 1, sizes.end(), std::greater());
    std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
    largest_experts_.push_back(std::move(sizes));
  }
}

uint64_t MemoryPlanner::ReplicatedBytes(Encoding cache_encoding) const {
  return checkpoint_.replicated_bytes() +
         (cache_encoding == Encoding::kFloat32 ? added_as_float32_ : added_as_bfloat16_);
}

// Shares differ by at most one expert, both within a layer and over the whole model.
uint64_t MemoryPlanner::FullestExpertShare(int group_size) const {
  uint64_t bytes = 0;
  size_t left_over = 0;
  std::vector<uint64_t> extras;  // one more expert, in each layer that does not divide evenly
  for (const std::vector<uint64_t>& largest : largest_experts_) {
    const size_t experts = largest.size() - 1;
    const size_t each = experts / group_size;
    bytes += largest[each];
    left_over += experts % group_size;
    if (experts % group_size != 0) extras.push_back(largest[each + 1] - largest[each]);
  }
  std::ranges::sort(extras, std::greater());
  extras.resize(DivideRoundingUp(left_over, group_size));
  return std::accumulate(extras.begin(), extras.end(), bytes);
}

// Adopting takes no rank past an even share of a layer, rounded up.
uint64_t MemoryPlanner::ExpertBytesAfterLosing(int lost, int group_size) const {
  if (lost == 0) return FullestExpertShare(group_size);
  uint64_t bytes = 0;
  for (const std::vector<uint64_t>& largest : largest_experts_) {
    bytes += largest[DivideRoundingUp(largest.size() - 1, std::max(1, group_size - lost))];
  }
  return bytes;
}

MemoryPlan MemoryPlanner::Plan(const control::EngineSettings& settings,
                               const MemoryRules& rules) const {
  MemoryPlan plan = ChooseStep(settings, rules);
  if (settings.has_spare_ranks()) {
    if (plan.spare_ranks > 0) {
      const absl::Status status = WithContext(
          plan.cache_tokens.status(), fmt::format("with --spare-ranks {}", settings.spare_ranks()));
      if (!status.ok()) plan.cache_tokens = status;
    }
    return plan;
  }
  const int group_size = settings.expert_parallel_size();
  if (!plan.cache_tokens.ok() || group_size == 1) return plan;

  // A spare is not worth smaller steps, nor both half of the cache and part of the context.
  MemoryPlan spared = PlanWith(plan.step.max_rows, 1, settings, rules);
  const int64_t enough =
      std::min(*plan.cache_tokens / 2, ContextLimit(settings, model().max_positions));
  if (spared.cache_tokens.value_or(-1) < enough) return plan;
  const uint64_t other_bytes = ReplicatedBytes(spared.cache.encoding) + spared.working_bytes +
                               *spared.cache_tokens * spared.cache.BytesPerToken();
  while (spared.spare_ranks + 1 < group_size &&
         other_bytes + ExpertBytesAfterLosing(spared.spare_ranks + 1, group_size) <=
             rules.budget_bytes) {
    ++spared.spare_ranks;
  }
  return spared;
}

uint64_t MemoryPlanner::TotalBytes(const MemoryPlan& plan, int group_size) const {
  return ReplicatedBytes(plan.cache.encoding) + plan.working_bytes +
         *plan.cache_tokens * plan.cache.BytesPerToken() +
         ExpertBytesAfterLosing(std::min(plan.spare_ranks, 1), group_size);
}

MemoryPlan MemoryPlanner::ChooseStep(const control::EngineSettings& settings,
                                     const MemoryRules& rules) const {
  const auto plan_with = [&](int tokens) {
    return PlanWith(tokens, settings.spare_ranks(), settings, rules);
  };
  const int wanted = WantedStepTokens(settings, rules);
  MemoryPlan plan = plan_with(std::min(wanted, kSmallestStep));
  if (!plan.cache_tokens.ok()) return plan;

  const int usual = rules.default_step_tokens(settings.expert_parallel_size());
  const int64_t context = ContextLimit(settings, model().max_positions);
  for (plan = plan_with(wanted); plan.step.max_rows > kSmallestStep;) {
    const int tokens = plan.step.max_rows;
    const absl::Status& status = plan.cache_tokens.status();
    if (!absl::IsResourceExhausted(status) &&
        (!status.ok() || tokens == settings.max_num_batched_tokens())) {
      break;
    }
    MemoryPlan smaller = plan_with(tokens > usual ? usual : std::max(tokens / 2, kSmallestStep));
    // A step that fits still gives way to a cache that is short of one context, for as long as that
    // makes the cache half as large again.
    if (status.ok() && (*plan.cache_tokens >= context ||
                        2 * smaller.cache_tokens.value_or(0) < 3 * *plan.cache_tokens)) {
      break;
    }
    plan = std::move(smaller);
  }
  return plan;
}

MemoryPlan MemoryPlanner::PlanWith(int step_tokens, int spare_ranks,
                                   const control::EngineSettings& settings,
                                   const MemoryRules& rules) const {
  const int group_size = settings.expert_parallel_size();
  MemoryPlan plan = {
      .step = {.group_size = group_size,
               .max_rows = step_tokens,
               .per_row = LargestOverMoeLayers(model(), &model::MoeSpec::experts_per_token),
               .width = model().hidden_size},
      .spare_ranks = std::min(spare_ranks, group_size - 1),
      .cache = LayOutCache(model(), *FindEncoding(settings.cache_type()), settings.block_size())};
  const absl::StatusOr<uint64_t> working_bytes = WorkingBytes(dry_layers_, rules, plan.step);
  if (!working_bytes.ok()) {
    plan.cache_tokens = working_bytes.status();
    return plan;
  }
  const uint64_t weight_bytes =
      ReplicatedBytes(plan.cache.encoding) + ExpertBytesAfterLosing(spare_ranks, group_size);
  const uint64_t room =
      rules.budget_bytes - std::min(rules.budget_bytes, weight_bytes + *working_bytes);
  plan.max_sequences = SequencesWithState(plan.cache, settings.max_num_seqs(), step_tokens,
                                          static_cast<double>(room) * rules.cache_fraction);
  plan.working_bytes = *working_bytes + plan.cache.FixedBytes(plan.max_sequences, step_tokens);

  // Sequences that share a prefix each list its pages, so the pools' size is no bound on the
  // tables.
  const size_t tables = std::min(plan.max_sequences, step_tokens);
  plan.cache_tokens =
      ChooseCacheTokens(settings, model().max_positions,
                        {.share_bytes = rules.budget_bytes,
                         .weight_bytes = weight_bytes + plan.working_bytes,
                         .bytes_per_token = plan.cache.BytesPerToken(),
                         .table_bytes_per_block = tables * plan.cache.TableBytesPerBlock(),
                         .cache_fraction = rules.cache_fraction});
  if (!plan.cache_tokens.ok()) return plan;
  const int64_t longest =
      std::min(*plan.cache_tokens, ContextLimit(settings, model().max_positions));
  plan.table_blocks = tables * DivideRoundingUp(longest, settings.block_size());
  plan.working_bytes += plan.table_blocks * plan.cache.TableBytesPerBlock();
  plan.cache.Resize(*plan.cache_tokens, plan.max_sequences, step_tokens);
  return plan;
}

}  // namespace conclave::worker
