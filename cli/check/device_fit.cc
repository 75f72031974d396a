#include "cli/check/device_fit.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/status.h"
#include "cli/flags/gpu_models.h"
#include "worker/cache/cache_budget.h"
#include "worker/memory/memory_advice.h"
#include "worker/memory/memory_plan.h"

namespace conclave::cli {
namespace {

// Of the longest length, and of a short one. None shares a prefix with another.
std::vector<RequestsAtOnce> CountRequests(const worker::MemoryPlan& plan, int64_t longest) {
  constexpr int64_t kShortRequest = 4096;
  const auto of_length = [&](int64_t tokens) {
    const int64_t in_cache = *plan.cache_tokens / RoundUp(tokens, plan.cache.block_tokens);
    return RequestsAtOnce{tokens,
                          std::min<int64_t>({in_cache, plan.max_sequences, plan.step.max_rows})};
  };
  if (longest <= kShortRequest) return {of_length(longest)};
  return {of_length(longest), of_length(kShortRequest)};
}

std::vector<std::string> FlagsOf(const worker::MemoryAdvice::Change& change,
                                 const CoordinatorFlags& flags, const CheckFlags& own) {
  std::vector<std::string> words;
  if (change.group_size) {
    const std::string size = std::to_string(*change.group_size);
    words = own.layout_resets;
    const bool resets = !words.empty();
    if (change.needs_more_ranks || resets) {
      words.insert(words.end(),
                   {"--data-parallel-size",
                    change.needs_more_ranks ? size : std::to_string(flags.data_parallel_size)});
    }
    if (flags.expert_parallel_size > 0 || resets)
      words.insert(words.end(), {"--expert-parallel-size", size});
  }
  words.insert(words.end(), change.flags.begin(), change.flags.end());
  return words;
}

DeviceFit Fit(const worker::MemoryPlanner& planner, const CoordinatorFlags& flags,
              const CheckFlags& own, const control::EngineSettings& settings,
              const std::string& device, const absl::StatusOr<worker::MemoryRules>& rules,
              std::vector<std::string>& notices) {
  if (!rules.ok()) return {.device = device, .obstacle = std::string(Message(rules.status()))};
  const worker::MemoryPlan plan = planner.Plan(settings, *rules);
  DeviceFit fit = {
      .device = device, .budget_bytes = rules->budget_bytes, .working_bytes = plan.working_bytes};
  const auto advise = [&] {
    worker::MemoryAdvice advice =
        worker::AdviseOnMemory(planner, settings, *rules, flags.data_parallel_size);
    // More ranks on the CPU would only divide this machine's memory further.
    if (advice.cheapest && (rules->card_bytes > 0 || !advice.cheapest->needs_more_ranks)) {
      fit.advice = FlagsOf(*advice.cheapest, flags, own);
    }
    return advice;
  };
  if (!plan.cache_tokens.ok()) {
    fit.obstacle = Message(plan.cache_tokens.status());
    if (!absl::IsResourceExhausted(plan.cache_tokens.status())) return fit;
    const worker::MemoryAdvice advice = advise();
    *fit.obstacle += "; " + advice.ToString();
    fit.fitting_group = advice.fitting_group;
    return fit;
  }
  fit.cache_tokens = *plan.cache_tokens;
  fit.max_model_len =
      std::min(fit.cache_tokens, worker::ContextLimit(settings, planner.model().max_positions));
  fit.step_tokens = plan.step.max_rows;
  fit.spare_ranks = plan.spare_ranks;
  fit.requests = CountRequests(plan, fit.max_model_len);
  const auto note_if_lowered = [&](std::string_view flag, int wanted, int planned) {
    if (planned >= wanted) return;
    notices.push_back(fmt::format("on {}, {} is lowered to {}", device, flag, planned));
  };
  note_if_lowered("--max-num-batched-tokens", worker::WantedStepTokens(settings, *rules),
                  fit.step_tokens);
  note_if_lowered("--max-num-seqs", settings.max_num_seqs(), plan.max_sequences);
  if (worker::IsCramped(planner, plan, settings, *rules)) {
    notices.push_back(fmt::format("on {}, {}", device, advise().ForCrampedPlan()));
  }
  return fit;
}

}  // namespace

void WeighRanks(const checkpoint::Checkpoint& checkpoint, const CoordinatorFlags& flags,
                const control::EngineSettings& settings, const CheckFlags& own,
                CheckReport& report) {
  const worker::MemoryPlanner planner(checkpoint);
  const Encoding cache_encoding = *FindEncoding(settings.cache_type());
  const worker::CacheLayout cache =
      worker::LayOutCache(checkpoint.model(), cache_encoding, settings.block_size());
  report.share = {.ranks = flags.data_parallel_size,
                  .group_size = settings.expert_parallel_size(),
                  .replicated_bytes = planner.ReplicatedBytes(cache_encoding),
                  .expert_bytes = planner.FullestExpertShare(settings.expert_parallel_size()),
                  .host_table_bytes = checkpoint.host_table_bytes(),
                  .cache_type = settings.cache_type(),
                  .cache_bytes_per_token = cache.BytesPerToken()};

  const auto try_device = [&](const std::string& name,
                              const absl::StatusOr<worker::MemoryRules>& rules) {
    report.devices.push_back(
        Fit(planner, flags, own, settings, name, rules, report.diagnosis.notices));
  };
  for (const auto& [name, bytes] : own.gpu.empty() ? KnownGpus() : std::vector{*FindGpu(own.gpu)}) {
    try_device(name, worker::GpuMemoryRules(bytes, settings));
  }
  if (own.gpu.empty()) try_device("cpu", worker::CpuMemoryRules(flags.data_parallel_size));
}

}  // namespace conclave::cli
