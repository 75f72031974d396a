#include "cli/commands/engine_settings.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "cli/flags/kv_events_config.h"
#include "cli/flags/speculative_config.h"
#include "kernels/slot_operands.h"
#include "worker/cache/cache_layout.h"

namespace conclave::cli {
namespace {

constexpr int kMostMtpDrafts = 4;
// A step may reject all of its drafts, and has room for all but one of the next.
static_assert(2 * kMostMtpDrafts - 1 <= worker::kMaxUncommittedTokens);
static_assert(kMostMtpDrafts <= kernels::kMostSlotDrafts);

std::string CacheType(const CoordinatorFlags& flags, const model::ModelDescription& model) {
  if (flags.kv_cache_dtype != "auto") return flags.kv_cache_dtype;
  if (flags.dtype == "auto") return std::string(EncodingName(model.narrow_type));
  if (flags.dtype == "half") return "float16";
  return flags.dtype == "float" ? "float32" : flags.dtype;
}

int GroupSize(const CoordinatorFlags& flags, const model::ModelDescription& model) {
  // Ranks with no experts to share have no reason to wait for each other.
  if (std::ranges::none_of(model.layers, &model::LayerSpec::moe)) return 1;
  return flags.expert_parallel_size > 0 ? flags.expert_parallel_size : flags.data_parallel_size;
}

control::Scheduling SchedulingFor(const CoordinatorFlags& flags) {
  control::Scheduling scheduling;
  if (flags.scheduling_policy == "fcfs") scheduling.set_policy(control::Scheduling::POLICY_FCFS);
  if (flags.scheduling_policy == "priority") {
    scheduling.set_policy(control::Scheduling::POLICY_PRIORITY);
  }
  scheduling.set_max_prefill_stall_ms(flags.max_prefill_stall_ms);
  scheduling.set_long_prefill_token_threshold(flags.long_prefill_token_threshold);
  scheduling.set_max_num_partial_prefills(flags.max_num_partial_prefills);
  scheduling.set_max_long_partial_prefills(flags.max_long_partial_prefills);
  return scheduling;
}

bool AsksForTiers(const OffloadingFlags& flags) {
  return flags.host_gib > 0 || flags.host_ratio > 0 || !flags.folder.empty();
}

control::Offloading OffloadingFor(const OffloadingFlags& flags) {
  const auto bytes_of = [](double gib) { return static_cast<uint64_t>(std::ceil(gib * 0x1p30)); };
  control::Offloading offloading;
  // Pages reach the disk through host memory, so a folder alone still needs some.
  offloading.set_host_bytes(bytes_of(flags.host_gib > 0 ? flags.host_gib : 1));
  if (flags.host_gib == 0 && flags.host_ratio > 0) offloading.set_host_ratio(flags.host_ratio);
  offloading.set_folder(flags.folder);
  offloading.set_disk_bytes(bytes_of(flags.disk_gib));
  return offloading;
}

}  // namespace

absl::StatusOr<control::EngineSettings> EngineSettingsFor(const CoordinatorFlags& flags,
                                                          const model::ModelDescription& model) {
  if (flags.max_model_len > model.max_positions) {
    return InvalidArgument("--max-model-len is {}, but the model's config allows at most {}",
                           flags.max_model_len, model.max_positions);
  }
  control::EngineSettings settings;
  settings.set_cache_type(CacheType(flags, model));
  settings.set_round_activations(flags.dtype != "float32" && flags.dtype != "float");
  settings.set_block_size(RoundUp(flags.block_size, worker::LargestCompressionRatio(model)));
  settings.set_kv_cache_tokens(flags.kv_cache_tokens);
  settings.set_max_model_len(flags.max_model_len);
  settings.set_max_num_seqs(flags.max_num_seqs);
  settings.set_max_num_batched_tokens(flags.max_num_batched_tokens);
  settings.set_prefix_caching(flags.prefix_caching);
  if (flags.prefix_caching && AsksForTiers(flags.offloading)) {
    *settings.mutable_offloading() = OffloadingFor(flags.offloading);
  }
  settings.set_reports_block_tokens(ParseKvEventsConfig(flags.kv_events_config)->has_value());
  *settings.mutable_scheduling() = SchedulingFor(flags);
  settings.set_exchange_timeout_seconds(flags.exchange_timeout_seconds);
  settings.set_expert_parallel_size(GroupSize(flags, model));
  if (flags.spare_ranks) settings.set_spare_ranks(*flags.spare_ranks);
  settings.set_config_overrides(flags.model.hf_overrides);
  settings.set_dummy_weights(flags.model.dummy_weights);
  ASSIGN_OR_RETURN(control::Speculation speculation,
                   ParseSpeculativeConfig(flags.model.speculative_config));
  if (speculation.method() == control::Speculation::METHOD_MTP) {
    speculation.set_depth(std::min(speculation.depth(),
                                   model.has_dspark() ? model.dspark.block_rows : kMostMtpDrafts));
  }
  // A checkpoint that lacks the block has said so in a notice.
  if (speculation.method() != control::Speculation::METHOD_MTP || model.has_prediction_block()) {
    *settings.mutable_speculation() = std::move(speculation);
  }
  settings.set_deterministic(flags.deterministic);
  settings.set_enforce_eager(flags.enforce_eager);
  settings.set_gpu_memory_utilization(flags.gpu_memory_utilization);
  settings.set_max_padded_exchange_bytes(static_cast<uint64_t>(flags.max_padded_exchange_mib)
                                         << 20);
  return settings;
}

std::vector<std::string> SettingsNotices(const CoordinatorFlags& flags,
                                         const model::ModelDescription& model,
                                         const control::EngineSettings& settings) {
  std::vector<std::string> notices;
  if (settings.block_size() != flags.block_size) {
    notices.push_back(fmt::format(
        "--block-size is raised from {} to {}, so that a block holds whole compressed entries",
        flags.block_size, settings.block_size()));
  }
  if (AsksForTiers(flags.offloading) && !settings.has_offloading()) {
    notices.emplace_back("the --kv-offloading flags have no effect without prefix caching");
  }
  const int asked = ParseSpeculativeConfig(flags.model.speculative_config)->depth();
  if (const int drafts = settings.speculation().depth(); drafts > 0 && drafts < asked) {
    notices.push_back(
        fmt::format("num_speculative_tokens is lowered from {} to {}, the most that {} drafts",
                    asked, drafts, model.has_dspark() ? "this DSpark drafter" : "an MTP block"));
  }
  if (settings.cache_type() == "fp8" && model.has_outlier_keys) {
    notices.push_back(
        fmt::format("--kv-cache-dtype fp8 may garble the output, since the keys of {} models have "
                    "large biases. "
                    "Compare some replies with those under --kv-cache-dtype auto",
                    model.family));
  }
  return notices;
}

}  // namespace conclave::cli
