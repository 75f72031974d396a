#include "worker/memory_advice.h"

#include <algorithm>
#include <functional>
#include <string_view>

#include <fmt/format.h>

namespace conclave {
namespace {

using Settings = control::EngineSettings;

// Less than this would load, but be of little use.
constexpr int kModestContext = 4096;
// More leaves too little for what the plan only estimates, such as NCCL's buffers.
constexpr double kHighestUtilization = 0.95;

struct Concession {
  std::string_view flag;
  std::string value;
  std::function<void(Settings&)> apply;
};

// Those that would change anything, from the cheapest.
std::vector<Concession> ConcessionsFor(const Settings& settings, const MemoryRules& rules) {
  std::vector<Concession> all;
  if (rules.card_bytes > 0 && settings.gpu_memory_utilization() < kHighestUtilization) {
    all.push_back({"--gpu-memory-utilization", fmt::to_string(kHighestUtilization),
                   [](Settings& some) { some.set_gpu_memory_utilization(kHighestUtilization); }});
  }
  if (settings.kv_cache_tokens() > 0) {
    all.push_back({"--kv-cache-tokens", "auto", &Settings::clear_kv_cache_tokens});
  }
  if (settings.cache_type() != "fp8") {
    all.push_back({"--kv-cache-dtype", "fp8", [](Settings& some) { some.set_cache_type("fp8"); }});
  }
  if (settings.spare_ranks() > 0) {
    all.push_back({"--spare-ranks", "auto", &Settings::clear_spare_ranks});
  }
  if (settings.max_model_len() > 0) {
    all.push_back({"--max-model-len", "auto", &Settings::clear_max_model_len});
  }
  return all;
}

class Adviser {
 public:
  Adviser(const MemoryPlanner& planner, const Settings& settings, const MemoryRules& rules)
      : planner_(planner),
        settings_(settings),
        rules_(rules),
        concessions_(ConcessionsFor(settings, rules)) {}

  // A set of concessions has a bit for each, so that a lower number is a cheaper set.
  unsigned every_concession() const { return (1U << concessions_.size()) - 1; }

  std::optional<MemoryAdvice::Change> Try(unsigned conceded, int group_size) const {
    MemoryAdvice::Change change;
    Settings settings = settings_;
    settings.set_expert_parallel_size(group_size);
    for (size_t index = 0; index < concessions_.size(); ++index) {
      if ((conceded >> index & 1) == 0) continue;
      const auto& [flag, value, apply] = concessions_[index];
      apply(settings);
      change.flags.insert(change.flags.end(), {std::string(flag), value});
    }
    const absl::StatusOr<MemoryRules> rules =
        rules_.card_bytes > 0 ? GpuMemoryRules(rules_.card_bytes, settings) : rules_;
    if (!rules.ok() || rules->budget_bytes > rules_.free_bytes) return std::nullopt;

    const MemoryPlan plan = planner_.Plan(settings, *rules);
    const bool asks_for_cache = settings.kv_cache_tokens() > 0 || settings.max_model_len() > 0;
    const int enough =
        asks_for_cache ? 1 : std::min(planner_.model().max_positions, kModestContext);
    change.cache_tokens = plan.cache_tokens.value_or(0);
    change.step_tokens = plan.step.max_rows;
    return change.cache_tokens >= enough ? std::optional(change) : std::nullopt;
  }

  std::optional<MemoryAdvice::Change> CheapestInGroupsOf(const std::vector<int>& sizes,
                                                         bool names_size) const {
    for (unsigned conceded = 0; conceded <= every_concession(); ++conceded) {
      for (const int size : sizes) {
        std::optional<MemoryAdvice::Change> change = Try(conceded, size);
        if (!change) continue;
        if (names_size && size != settings_.expert_parallel_size()) {
          change->flags.insert(change->flags.begin(),
                               {"--expert-parallel-size", std::to_string(size)});
        }
        return change;
      }
    }
    return std::nullopt;
  }

  std::optional<int> SmallestLargerGroup(unsigned conceded) const {
    for (int size = settings_.expert_parallel_size() + 1; size <= LargestGroup(); ++size) {
      if (Try(conceded, size)) return size;
    }
    return std::nullopt;
  }

  // Beyond a rank for each expert, more ranks hold no less.
  int LargestGroup() const {
    int experts = 1;
    for (const LayerSpec& layer : planner_.model().layers) {
      if (layer.moe() != nullptr) experts = std::max(experts, layer.moe()->experts);
    }
    return std::min(rules_.largest_group, experts);
  }

 private:
  const MemoryPlanner& planner_;
  const Settings& settings_;
  const MemoryRules& rules_;
  const std::vector<Concession> concessions_;
};

}  // namespace

std::string MemoryAdvice::ToString() const {
  if (!cheapest) return "no number of such ranks would fit";
  const auto group_of = [](int size) {
    return fmt::format("a group of {} ranks with that much each would fit", size);
  };
  std::string text = cheapest->more_ranks ? group_of(*cheapest->more_ranks) : "it would fit";
  if (!cheapest->flags.empty()) text += fmt::format(" with {}", fmt::join(cheapest->flags, " "));
  text += fmt::format(" (a cache of {} tokens, in steps of {})", cheapest->cache_tokens,
                      cheapest->step_tokens);
  if (fitting_group && !cheapest->more_ranks) text += ", or else " + group_of(*fitting_group);
  return text;
}

MemoryAdvice AdviseOnMemory(const MemoryPlanner& planner, const control::EngineSettings& settings,
                            const MemoryRules& rules, int ranks) {
  const Adviser adviser(planner, settings, rules);
  std::vector<int> sizes_at_hand = {settings.expert_parallel_size()};
  for (int size = sizes_at_hand.front() + 1; size <= std::min(ranks, adviser.LargestGroup());
       ++size) {
    if (ranks % size == 0) sizes_at_hand.push_back(size);
  }
  MemoryAdvice advice = {.cheapest = adviser.CheapestInGroupsOf(sizes_at_hand, /*names_size=*/true),
                         .fitting_group = adviser.SmallestLargerGroup(0)};
  if (advice.cheapest) return advice;

  const std::optional<int> size = advice.fitting_group
                                      ? advice.fitting_group
                                      : adviser.SmallestLargerGroup(adviser.every_concession());
  if (!size) return advice;
  advice.cheapest = adviser.CheapestInGroupsOf({*size}, /*names_size=*/false);
  advice.cheapest->more_ranks = size;
  return advice;
}

}  // namespace conclave
