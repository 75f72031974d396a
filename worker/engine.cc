#include "worker/engine.h"

#include <algorithm>
#include <utility>

#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"
#include "worker/memory/memory_advice.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {
namespace {

// As in vLLM, without a threshold a prompt is long if it has over 4% of the context.
int LongPromptTokens(const control::EngineSettings& settings,
                     const model::ModelDescription& model) {
  const int threshold = settings.scheduling().long_prefill_token_threshold();
  const int context = settings.max_model_len() > 0 ? settings.max_model_len() : model.max_positions;
  return threshold > 0 ? threshold : context / 25;
}

// Windows that are published with every block must be whole everywhere. Even a snapshot publishes
// whole pages, and another snapshot may later read all of those.
int LateReach(const model::ModelDescription& model, const CacheLayout& cache) {
  const auto is_published = [&](const PoolLayout& pool) {
    return pool.window > 0 && !cache.IsFixedState(pool);
  };
  if (model.late_layers.reach == 0 || std::ranges::any_of(cache.pools, is_published)) return 0;
  return model.late_layers.reach + cache.block_tokens;
}

}  // namespace

Engine::Engine(control::EngineSettings settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
               std::unique_ptr<Backend> backend, MemoryPlan plan, StepWatch& watch)
    : settings_(std::move(settings)),
      checkpoint_(std::move(checkpoint)),
      backend_(std::move(backend)),
      watch_(watch),
      step_limits_(plan.step),
      max_step_tokens_(plan.step.max_rows),
      table_blocks_(plan.table_blocks),
      max_sequences_(plan.max_sequences),
      spare_ranks_(plan.spare_ranks),
      cache_layout_(std::move(plan.cache)),
      cache_tokens_(*plan.cache_tokens) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(
    const control::EngineSettings& settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
    std::unique_ptr<Backend> backend, StepWatch& watch, const Neighbours& neighbours) {
  if (checkpoint->fingerprint() != settings.checkpoint_fingerprint()) {
    return FailedPrecondition(
        "its checkpoint differs from the coordinator's {} in its config or its weights",
        Printable(settings.model()));
  }
  if (!FindEncoding(settings.cache_type())) {
    return Unimplemented("unknown KV cache type {}", Printable(settings.cache_type()));
  }

  const MemoryPlanner planner(*checkpoint);
  const MemoryRules& rules = backend->traits().memory;
  MemoryPlan plan = planner.Plan(settings, rules);
  // A worker does not know how many other groups there are.
  const auto advise = [&] {
    return AdviseOnMemory(planner, settings, rules, settings.expert_parallel_size());
  };
  if (absl::IsResourceExhausted(plan.cache_tokens.status())) {
    return ResourceExhausted("{}; {}", Message(plan.cache_tokens.status()), advise().ToString());
  }
  RETURN_IF_ERROR(plan.cache_tokens.status());
  if (IsCramped(planner, plan, settings, rules)) spdlog::warn("{}", advise().ForCrampedPlan());
  if (plan.step.max_rows < WantedStepTokens(settings, rules)) {
    spdlog::warn("--max-num-batched-tokens is lowered to {}, to leave room for the KV cache",
                 plan.step.max_rows);
  }
  if (plan.max_sequences < settings.max_num_seqs()) {
    spdlog::warn(
        "--max-num-seqs is lowered to {}, since there is no room for the penalty counts, sliding "
        "windows and recurrent or compressor state of more",
        plan.max_sequences);
  }

  std::unique_ptr<CacheTiers> tiers;
  if (settings.has_offloading()) {
    const uint64_t host_bytes =
        rules.card_bytes > 0 ? 0 : planner.TotalBytes(plan, settings.expert_parallel_size());
    ASSIGN_OR_RETURN(tiers, OpenTiers({settings, *checkpoint, plan.cache, backend->device(),
                                       neighbours, host_bytes}));
  }

  std::unique_ptr<Engine> engine(
      new Engine(settings, std::move(checkpoint), std::move(backend), std::move(plan), watch));
  engine->tiers_ = std::move(tiers);
  RETURN_IF_ERROR(engine->Allocate());
  return engine;
}

ExchangeLimits Engine::LimitsInGroup(int group_size) const {
  ExchangeLimits limits = step_limits_;
  limits.group_size = group_size;
  limits.max_rows = max_step_tokens_;
  return limits;
}

void Engine::LimitSteps(int tokens) {
  max_step_tokens_ = std::clamp(tokens, 1, step_limits_.max_rows);
  scheduler_->LimitSteps(max_step_tokens_);
}

absl::Status Engine::Allocate() {
  const model::ModelDescription& description = checkpoint_->model();
  const SchedulerLimits limits{.max_sequences = max_sequences_,
                               .max_step_tokens = max_step_tokens(),
                               .draft_room = DraftRoom(settings_.speculation(), description),
                               .scheduling = settings_.scheduling(),
                               .long_prompt_tokens = LongPromptTokens(settings_, description),
                               .late_reach = LateReach(description, cache_layout_)};
  const WorkspaceLimits workspace = {max_step_tokens(), settings_.expert_parallel_size(),
                                     backend_->traits().memory.activation_type};
  ASSIGN_OR_RETURN(runner_, Runner::Load(*checkpoint_, *backend_, watch_.pulse,
                                         {workspace, cache_layout_, table_blocks_,
                                          std::min(max_sequences_, max_step_tokens())}));
  scheduler_.emplace(CacheManager(cache_layout_, settings_.prefix_caching(), tiers_.get(),
                                  settings_.reports_block_tokens()),
                     limits);
  if (!tiers_) return absl::OkStatus();
  ASSIGN_OR_RETURN(mover_,
                   PageMover::Create(PageMap::Of(cache_layout_, runner_->cache()),
                                     {PageMover::TrayBytesFor(cache_layout_, max_step_tokens())},
                                     scheduler_->cache(), *tiers_, *backend_));
  return absl::OkStatus();
}

bool Engine::Suits(control::EngineSettings settings) const {
  const auto length_of = [&](const control::EngineSettings& some) -> int64_t {
    if (some.max_model_len() > 0) return some.max_model_len();
    return std::min<int64_t>(checkpoint_->model().max_positions, cache_tokens_);
  };
  if (length_of(settings) <= length_of(settings_)) {
    settings.set_max_model_len(settings_.max_model_len());
  }
  return google::protobuf::util::MessageDifferencer::Equals(settings, settings_);
}

absl::Status Engine::TendExperts(std::chrono::steady_clock::duration rested,
                                 const std::function<bool()>& interrupted) {
  // A turn is as long as the step before it, so steps and loading each keep half of their speed.
  constexpr std::chrono::steady_clock::duration kShortestTurn = std::chrono::milliseconds(5);
  const auto until =
      std::chrono::steady_clock::now() + std::max(kShortestTurn, std::min(rested, step_time_));
  return backend_->WithoutPeers([&] { return runner_->experts().DoChores(until, interrupted); });
}

control::Prepared Engine::Describe() const {
  control::Prepared prepared;
  prepared.set_expert_bytes(runner_->experts().bytes());
  prepared.set_kv_bytes_per_token(cache_layout_.BytesPerToken());
  prepared.set_kv_cache_tokens(cache_tokens_);
  prepared.set_spare_ranks(spare_ranks_);
  prepared.set_max_step_tokens(step_limits_.max_rows);
  prepared.set_max_sequences(max_sequences_);
  return prepared;
}

void Engine::OnStep(std::span<const StepHeader> headers, std::span<const PassResult> passes,
                    std::chrono::steady_clock::duration time) {
  step_time_ = time;
  active_experts_.clear();
  int previous = -1;
  runner_->ForEachExpertLayer(passes, [&](int layer, std::span<const int32_t> offsets) {
    watch_.tally.AddExpertRows(layer, offsets);
    // An MTP block counts once, by its last pass.
    if (std::exchange(previous, layer) == layer) active_experts_.pop_back();
    int& active = active_experts_.emplace_back();
    for (size_t expert = 0; expert + 1 < offsets.size(); ++expert) {
      if (offsets[expert + 1] > offsets[expert]) ++active;
    }
  });
  pace_.OnStep(headers, time);
  scheduler_->LimitPrefill(pace_.allowance());
}

std::optional<control::StepReport> Engine::TakeReport() {
  std::optional<control::StepReport> report = scheduler_->TakeReport();
  if (!report || report->computed_tokens() == 0) return report;
  report->set_microseconds(step_time_ / std::chrono::microseconds(1));
  report->mutable_active_experts()->Add(active_experts_.begin(), active_experts_.end());
  return report;
}

std::optional<control::CacheNews> Engine::TakeCacheNews() {
  control::CacheNews news;
  scheduler_->cache().journal().TakeInto(news);
  if (tiers_) tiers_->TakeNews(news);
  if (news.device().empty() && news.tiers().empty()) return std::nullopt;
  return news;
}

void Engine::RecountCaches() {
  scheduler_->cache().Recount();
  if (tiers_) tiers_->Recount();
}

void Engine::WakeWith(std::function<void()> wake) {
  if (tiers_) tiers_->WakeWith(std::move(wake));
}

}  // namespace conclave::worker
