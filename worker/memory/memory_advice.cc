#include "worker/memory/memory_advice.h"

#include <algorithm>
#include <functional>
#include <string_view>

#include <fmt/format.h>

namespace conclave::worker {
namespace {

using Settings = control::EngineSettings;

// Less than this would load, but be of little use.
constexpr int kModestContext = 4096;
constexpr int kModestStep = 256;
// More leaves too little for what the plan only estimates, such as NCCL's buffers.
constexpr double kHighestUtilization = 0.95;

struct Concession {
  std::string_view flag;
  std::string value;
  std::function<void(Settings&)> apply;
  bool gives_up_a_requirement = true;
};

bool HasUsefulCache(const MemoryPlanner& planner, const MemoryPlan& plan,
                    const Settings& settings) {
  const bool asks_for_cache = settings.kv_cache_tokens() > 0 || settings.max_model_len() > 0;
  return plan.cache_tokens.value_or(0) >=
         (asks_for_cache ? 1 : std::min(planner.model().max_positions, kModestContext));
}

// Those that would change anything, from the cheapest.
std::vector<Concession> ConcessionsFor(const model::ModelDescription& model,
                                       const Settings& settings, const MemoryRules& rules) {
  std::vector<Concession> all;
  if (rules.card_bytes > 0 && settings.gpu_memory_utilization() < kHighestUtilization) {
    all.push_back({"--gpu-memory-utilization", fmt::to_string(kHighestUtilization),
                   [](Settings& some) { some.set_gpu_memory_utilization(kHighestUtilization); },
                   false});
  }
  if (settings.kv_cache_tokens() > 0) {
    all.push_back({"--kv-cache-tokens", "auto", &Settings::clear_kv_cache_tokens});
  }
  if (settings.cache_type() != "fp8" && !model.has_outlier_keys) {
    all.push_back(
        {"--kv-cache-dtype", "fp8", [](Settings& some) { some.set_cache_type("fp8"); }, false});
  }
  if (settings.spare_ranks() > 0) {
    all.push_back({"--spare-ranks", "auto", &Settings::clear_spare_ranks});
  }
  if (settings.max_model_len() > 0) {
    all.push_back({"--max-model-len", "auto", &Settings::clear_max_model_len});
  }
  return all;
}

enum class Steps : uint8_t { kAny, kModest };

class Adviser {
 public:
  Adviser(const MemoryPlanner& planner, const Settings& settings, const MemoryRules& rules)
      : planner_(planner),
        settings_(settings),
        rules_(rules),
        concessions_(ConcessionsFor(planner.model(), settings, rules)) {}

  // A set of concessions has a bit for each, so that a lower number is a cheaper set.
  unsigned every_concession() const { return (1U << concessions_.size()) - 1; }

  // Those that keep the context, the cache and the spare ranks that were asked for.
  unsigned mild_concessions() const {
    unsigned mild = 0;
    for (size_t index = 0; index < concessions_.size(); ++index) {
      if (!concessions_[index].gives_up_a_requirement) mild |= 1U << index;
    }
    return mild;
  }

  std::optional<MemoryAdvice::Change> Try(unsigned conceded, int group_size, Steps steps) const {
    MemoryAdvice::Change change;
    if (group_size != settings_.expert_parallel_size()) change.group_size = group_size;
    Settings settings = settings_;
    settings.set_expert_parallel_size(group_size);
    for (size_t index = 0; index < concessions_.size(); ++index) {
      if ((conceded >> index & 1) == 0) continue;
      const Concession& concession = concessions_[index];
      concession.apply(settings);
      change.flags.insert(change.flags.end(), {std::string(concession.flag), concession.value});
    }
    const absl::StatusOr<MemoryRules> rules =
        rules_.card_bytes > 0 ? GpuMemoryRules(rules_.card_bytes, settings) : rules_;
    if (!rules.ok() || rules->budget_bytes > rules_.free_bytes) return std::nullopt;

    const MemoryPlan plan = planner_.Plan(settings, *rules);
    if (!HasUsefulCache(planner_, plan, settings)) return std::nullopt;
    if (steps == Steps::kModest && IsCramped(planner_, plan, settings, *rules)) return std::nullopt;
    change.cache_tokens = *plan.cache_tokens;
    change.step_tokens = plan.step.max_rows;
    return change;
  }

  std::optional<MemoryAdvice::Change> CheapestInGroupsOf(const std::vector<int>& sizes) const {
    for (unsigned conceded = 0; conceded <= every_concession(); ++conceded) {
      for (const int size : sizes) {
        if (auto change = Try(conceded, size, Steps::kModest)) return change;
      }
    }
    return std::nullopt;
  }

  std::optional<int> SmallestGroupOver(int ranks, unsigned conceded, Steps steps) const {
    for (int size = ranks + 1, largest = LargestGroup(); size <= largest; ++size) {
      if (Try(conceded, size, steps)) return size;
    }
    return std::nullopt;
  }

  // Beyond a rank for each expert, more ranks hold no less.
  int LargestGroup() const {
    const int experts =
        std::max(1, LargestOverMoeLayers(planner_.model(), &model::MoeSpec::experts));
    return std::min(rules_.largest_group, experts);
  }

 private:
  const MemoryPlanner& planner_;
  const Settings& settings_;
  const MemoryRules& rules_;
  const std::vector<Concession> concessions_;
};

std::string GroupThatFits(int size) {
  return fmt::format("an EP group of {} ranks with that much each would fit", size);
}

std::string Describe(const MemoryAdvice::Change& change) {
  std::string text = change.needs_more_ranks ? GroupThatFits(*change.group_size) : "it would fit";
  if (change.group_size && !change.needs_more_ranks) {
    text += fmt::format(" in groups of {}", *change.group_size);
  }
  if (!change.flags.empty()) text += fmt::format(" with {}", fmt::join(change.flags, " "));
  return fmt::format("{} (a KV cache of {} tokens, in steps of {})", text, change.cache_tokens,
                     change.step_tokens);
}

}  // namespace

bool IsCramped(const MemoryPlanner& planner, const MemoryPlan& plan,
               const control::EngineSettings& settings, const MemoryRules& rules) {
  return !HasUsefulCache(planner, plan, settings) ||
         plan.step.max_rows < std::min(WantedStepTokens(settings, rules), kModestStep);
}

std::string MemoryAdvice::ToString() const {
  if (!cheapest) {
    return fitting_group ? GroupThatFits(*fitting_group) : "no number of such ranks would fit";
  }
  const bool is_the_same = cheapest->flags.empty() && cheapest->group_size == fitting_group;
  if (!fitting_group || is_the_same) return Describe(*cheapest);
  return fmt::format("{}; with no other change, {}", Describe(*cheapest),
                     GroupThatFits(*fitting_group));
}

std::string MemoryAdvice::ForCrampedPlan() const {
  const std::string text = "the model barely fits";
  return cheapest ? fmt::format("{}; for more room, {}", text, Describe(*cheapest)) : text;
}

MemoryAdvice AdviseOnMemory(const MemoryPlanner& planner, const control::EngineSettings& settings,
                            const MemoryRules& rules, int ranks) {
  const Adviser adviser(planner, settings, rules);
  const int group_size = settings.expert_parallel_size();
  std::vector<int> sizes_at_hand = {group_size};
  for (int size = group_size + 1; size <= std::min(ranks, adviser.LargestGroup()); ++size) {
    if (ranks % size == 0) sizes_at_hand.push_back(size);
  }
  MemoryAdvice advice = {.cheapest = adviser.CheapestInGroupsOf(sizes_at_hand),
                         .fitting_group = adviser.SmallestGroupOver(group_size, 0, Steps::kAny)};
  if (advice.cheapest) return advice;

  for (const unsigned conceded : {adviser.mild_concessions(), adviser.every_concession()}) {
    if (const std::optional<int> size =
            adviser.SmallestGroupOver(ranks, conceded, Steps::kModest)) {
      advice.cheapest = adviser.CheapestInGroupsOf({*size});
      advice.cheapest->needs_more_ranks = true;
      break;
    }
  }
  return advice;
}

}  // namespace conclave::worker
