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

}  // namespace

Engine::Engine(control::EngineSettings settings, std::unique_ptr<checkpoint::Checkpoint> checkpoint,
               std::unique_ptr<Backend> backend, MemoryPlan plan, StepWatch& watch)
    : settings_(std::move(settings)),
      checkpoint_(std::move(checkpoint)),
      backend_(std::move(backend)),
      device_(backend_->device()),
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
    std::unique_ptr<Backend> backend, StepWatch& watch) {
  if (checkpoint->fingerprint() != settings.checkpoint_fingerprint()) {
    return FailedPrecondition(
        "its checkpoint differs from the coordinator's {} in its config or its weights",
        Printable(settings.model()));
  }
  const std::optional<Encoding> encoding = FindEncoding(settings.cache_type());
  if (!encoding) return Unimplemented("unknown cache type {}", Printable(settings.cache_type()));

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
    spdlog::warn("--max-num-batched-tokens is lowered to {}, to leave room for the cache",
                 plan.step.max_rows);
  }
  if (plan.max_sequences < settings.max_num_seqs()) {
    spdlog::warn("--max-num-seqs is lowered to {}, since the fixed state of more does not fit",
                 plan.max_sequences);
  }

  std::unique_ptr<Engine> engine(
      new Engine(settings, std::move(checkpoint), std::move(backend), std::move(plan), watch));
  RETURN_IF_ERROR(engine->backend_->Verify(*engine->checkpoint_, *encoding));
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
                               .draft_room = DraftRoom(settings_.speculation()),
                               .scheduling = settings_.scheduling(),
                               .long_prompt_tokens = LongPromptTokens(settings_, description)};
  ASSIGN_OR_RETURN(CacheStorage cache,
                   CacheStorage::Allocate(description, cache_layout_, table_blocks_, device_));
  ASSIGN_OR_RETURN(
      workspace_,
      Workspace::Allocate(description, limits.max_step_tokens, settings_.expert_parallel_size(),
                          kernels::Arena(device_, kernels::Device::Usage::kGrowing)));
  expert_offsets_.resize(workspace_->offsets_per_layer * description.layers.size());
  ASSIGN_OR_RETURN(ReplicatedWeights weights,
                   LoadReplicatedWeights(*checkpoint_, cache_layout_.encoding, device_));
  model_.emplace(ResidentModel{description, std::move(weights), ExpertShard(*checkpoint_, device_),
                               std::move(cache)});
  ASSIGN_OR_RETURN(OutputHead head,
                   OutputHead::Allocate(description, device_,
                                        kernels::Arena(device_, kernels::Device::Usage::kGrowing)));
  head_.emplace(std::move(head));
  scheduler_.emplace(CacheManager(cache_layout_, settings_.prefix_caching()), limits);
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
  return backend_->WithoutPeers([&] { return model_->experts.DoChores(until, interrupted); });
}

control::Prepared Engine::Describe() const {
  control::Prepared prepared;
  prepared.set_expert_bytes(model_->experts.bytes());
  prepared.set_kv_bytes_per_token(cache_layout_.BytesPerToken());
  prepared.set_kv_cache_tokens(cache_tokens_);
  prepared.set_spare_ranks(spare_ranks_);
  prepared.set_max_step_tokens(step_limits_.max_rows);
  prepared.set_max_sequences(max_sequences_);
  return prepared;
}

void Engine::BeginPass(const StepPlan& plan, std::span<const StepHeader> headers,
                       StepGraphs& graphs) {
  // A GPU is watched apart.
  if (backend_->traits().asynchronous) watch_.pulse.Begin(Pace::kSlow);
  if (plan.pass == Pass::kModel) step_start_ = std::chrono::steady_clock::now();
  pass_headers_.assign(headers.begin(), headers.end());
  if (plan.pass == Pass::kLaterDraft) {
    for (StepHeader& header : pass_headers_) header.token_count = header.drafting;
  }
  shape_ = uploader_.Upload(plan, graphs.BeginStep(pass_headers_), *workspace_, device_);
  if (plan.pass == Pass::kModel && &plan != ahead_) model_->cache.SetPageTables(plan.page_tables);
}

absl::Status Engine::QueueLayers(ExpertExchange& exchange, StepGraphs& graphs) {
  // A std::function holds two pointers without allocating.
  return graphs.Queue(shape_.pass, [this, &exchange] {
    return conclave::worker::QueueLayers(shape_, *model_, *workspace_, exchange, device_,
                                         watch_.pulse);
  });
}

void Engine::QueueOutputs(const StepPlan& plan, StepResult& result) {
  const kernels::Rows residual{workspace_->residual, shape_.rows, model_->description.hidden_size};
  head_->Run(plan, model_->weights, residual, result);
  kernels::Download(device_, workspace_->groups.offsets, std::span(expert_offsets_));
}

absl::Status Engine::FinishStep(const StepPlan& plan, std::span<const StepHeader> headers,
                                ExpertExchange& exchange, StepGraphs& graphs) {
  const Backend::Traits& traits = backend_->traits();
  const control::Speculation& speculation = settings_.speculation();
  const bool speculates = speculation.method() != control::Speculation::METHOD_NONE;
  QueueOutputs(plan, result_);
  ahead_ = traits.asynchronous && !speculates ? scheduler_->PlanAhead() : nullptr;
  // The device takes them in order, after the layers that read this step's.
  if (ahead_ != nullptr) model_->cache.SetPageTables(ahead_->page_tables);
  RETURN_IF_ERROR(device_.Synchronize());

  if (speculates) {
    const int depth = DraftDepth(speculation, {traits.spare_rows, max_step_tokens()}, headers);
    const PassRunner run = [&](const StepPlan& pass, StepResult& result) {
      return RunPass(pass, headers, exchange, graphs, result);
    };
    ASSIGN_OR_RETURN(drafts_, MakeDrafts(speculation, depth, plan, result_, run));
  }
  RETURN_IF_ERROR(exchange.ConfirmStep());
  step_time_ = std::chrono::steady_clock::now() - step_start_;
  pace_.OnStep(headers, step_time_);
  scheduler_->LimitPrefill(pace_.allowance());
  for (int layer = 0; layer < model_->description.main_layers(); ++layer) TallyExperts(layer);
  return absl::OkStatus();
}

const StepPlan* Engine::TakeNextStep() {
  return ahead_ != nullptr && scheduler_->ResolveAhead(result_) ? ahead_ : nullptr;
}

void Engine::Commit() { scheduler_->Commit(result_, std::exchange(drafts_, {})); }

absl::Status Engine::RunPass(const StepPlan& plan, std::span<const StepHeader> headers,
                             ExpertExchange& exchange, StepGraphs& graphs, StepResult& result) {
  BeginPass(plan, headers, graphs);
  RETURN_IF_ERROR(QueueLayers(exchange, graphs));
  QueueOutputs(plan, result);
  RETURN_IF_ERROR(device_.Synchronize());
  if (plan.pass != Pass::kModel) TallyExperts(model_->description.main_layers());
  return absl::OkStatus();
}

void Engine::TallyExperts(int layer) {
  if (model_->description.layers[layer].moe() == nullptr) return;
  watch_.tally.AddExpertRows(layer, ExpertOffsets(layer));
}

std::span<const int32_t> Engine::ExpertOffsets(int layer) const {
  return std::span(expert_offsets_)
      .subspan(layer * workspace_->offsets_per_layer,
               model_->description.layers[layer].moe()->experts + 1);
}

const control::StepReport* Engine::TakeReport() {
  control::StepReport* report = scheduler_->TakeReport();
  if (report == nullptr || report->computed_tokens() == 0) return report;
  report->set_microseconds(step_time_ / std::chrono::microseconds(1));
  for (int layer = 0; layer < std::ssize(model_->description.layers); ++layer) {
    if (model_->description.layers[layer].moe() == nullptr) continue;
    const std::span<const int32_t> offsets = ExpertOffsets(layer);
    int active = 0;
    for (size_t expert = 0; expert + 1 < offsets.size(); ++expert) {
      if (offsets[expert + 1] > offsets[expert]) ++active;
    }
    report->add_active_experts(active);
  }
  return report;
}

}  // namespace conclave::worker
