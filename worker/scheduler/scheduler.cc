#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/status.h"
#include "worker/guidance/guide.h"
#include "worker/plan/verifier.h"
#include "worker/scheduler/step_writer.h"

namespace conclave::worker {
namespace {

void CopyScore(const kernels::TokenScore& score, v1::Logprob& out) {
  out.set_token_id(score.token);
  out.set_logprob(score.logprob);
  out.set_rank(score.rank);
}

void CopyScores(std::span<const kernels::TokenScore> scores, int top, v1::TokenLogprobs& out) {
  CopyScore(scores.front(), *out.mutable_actual());
  for (const kernels::TokenScore& score : scores.subspan(1, top)) CopyScore(score, *out.add_top());
}

std::span<const kernels::TokenScore> ScoresOf(size_t row, int top,
                                              std::span<const kernels::TokenScore> scores) {
  const size_t per_row = 1 + top;
  return scores.subspan(row * per_row, per_row);
}

// A pending step and the one after it may each add a token and all their drafts.
bool IsGuideDue(const Sequence& sequence) {
  constexpr int kMostTokensUnseen = 2 * (1 + kMaxUncommittedTokens);
  return sequence.idle_guide && sequence.length() - sequence.prompt_length() + kMostTokensUnseen >=
                                    sequence.idle_guide->idle_tokens();
}

// The sequence must be in no pending plan.
void RouseGuideIfDue(Sequence& sequence) {
  if (!IsGuideDue(sequence)) return;
  std::shared_ptr<Guide> guide = std::exchange(sequence.idle_guide, nullptr);
  if (guide->Rouse(sequence.tokens().subspan(sequence.prompt_length()), sequence.drafts)) {
    sequence.guide = std::move(guide);
  }
}

}  // namespace

Scheduler::Scheduler(CacheManager cache, SchedulerLimits limits)
    : limits_(std::move(limits)), batch_(std::move(cache), limits_.scheduling.policy()) {
  for (Step& step : steps_) step.plan.page_changes.resize(cache_.pool_count());
}

void Scheduler::Add(const control::Submit& submit, std::shared_ptr<Guide> guide) {
  auto entry = std::make_unique<Entry>(submit);
  (guide && guide->idle_tokens() ? entry->idle_guide : entry->guide) = std::move(guide);
  RouseGuideIfDue(*entry);
  batch_.Add(std::move(entry));
  report();
}

void Scheduler::Abort(const control::AttemptId& id) {
  if (batch_.Remove(id)) report();
}

void Scheduler::AbortAll() {
  batch_.RemoveIf([](const Entry& /*entry*/) { return true; });
  pending_ = 0;
  report_.reset();
}

void Scheduler::LimitSteps(int tokens) {
  limits_.max_step_tokens = tokens;
  divider_.Unsettle();
}

void Scheduler::AwaitGuides() {
  for (const std::unique_ptr<Entry>& entry : batch_.running()) {
    if (entry->guide) entry->guide->AwaitBriefly();
  }
}

const StepPlan& Scheduler::Plan() {
  if (std::exchange(pending_, 0) > 0) {
    for (const std::unique_ptr<Entry>& entry : batch_.running()) entry->has_filled_slot = false;
  }
  for (const std::unique_ptr<Entry>& entry : batch_.running()) RouseGuideIfDue(*entry);
  batch_.EndFetches();
  divider_.Divide(std::nullopt);
  for (const control::AttemptId& id : batch_.preempted()) *report().add_preempted() = id;
  batch_.preempted().clear();
  return WritePlan();
}

const StepPlan* Scheduler::PlanAhead(int depth) {
  if (pending_ == 0) return &Plan();
  CONCLAVE_CHECK(pending_ == 1 && latest_ == oldest_);
  const auto is_guided = [](const auto& entry) {
    return (entry->guide && entry->grant.known > 0) || IsGuideDue(*entry);
  };
  if (std::ranges::any_of(batch_.running(), is_guided)) return nullptr;
  batch_.EndFetches();
  for (const std::unique_ptr<Entry>& entry : batch_.running()) entry->pending = entry->grant;
  const StepPlan* plan = divider_.Divide(depth) ? &WritePlan() : nullptr;
  for (const std::unique_ptr<Entry>& entry : batch_.running()) entry->pending = {};
  return plan;
}

const StepPlan& Scheduler::WritePlan() {
  latest_ = (oldest_ + pending_) % steps_.size();
  auto& [plan, members] = steps_[latest_];
  plan.Clear();
  members.clear();
  for (const bool shallow : {false, true}) {
    if (shallow && limits_.late_reach == 0) break;
    for (const std::unique_ptr<Entry>& entry : batch_.running()) {
      if (entry->grant.known == 0 || IsShallow(*entry, limits_.late_reach) != shallow) continue;
      members.push_back({entry->admission, plan.scoring.prompt_rows.size()});
      AddToPlan(*entry, plan);
      if (!shallow) continue;
      plan.shallow_rows += entry->grant.known;
      ++plan.shallow_sequences;
    }
  }
  if (!plan.empty()) ++pending_;
  return plan;
}

Entry* Scheduler::FindMember(const Step& step, size_t index) const {
  return batch_.FindAdmitted(step.plan.sequences[index].slot, step.members[index].admission);
}

std::vector<const Sequence*> Scheduler::planned() const {
  std::vector<const Sequence*> sequences(pending_ > 0 ? oldest().members.size() : 0);
  for (size_t index = 0; index < sequences.size(); ++index) {
    sequences[index] = FindMember(oldest(), index);
  }
  return sequences;
}

bool Scheduler::AnnounceNewcomers() {
  const Step& step = steps_[latest_];
  const int64_t number = divider_.steps() + (latest_ == oldest_ ? 0 : 1);
  bool any = false;
  for (size_t index = 0; index < step.members.size(); ++index) {
    Entry* entry = FindMember(step, index);
    if (entry == nullptr) continue;
    const std::optional<int64_t> previous = std::exchange(entry->announced_step, number);
    if (previous && *previous >= number - 1) continue;
    AddProgress(*entry);
    any = true;
  }
  return any;
}

void Scheduler::Commit(const PassResult& result, Drafts drafts) {
  if (pending_ == 0) return;
  const StepPlan& plan = oldest().plan;
  divider_.OnCommit(static_cast<int>(plan.tokens.size()));
  std::vector<const Entry*> ended;
  for (size_t index = 0; index < plan.sequences.size(); ++index) {
    Entry* entry = FindMember(oldest(), index);
    if (entry == nullptr) continue;
    report().set_computed_tokens(report().computed_tokens() + plan.sequences[index].row_count);
    const int known = entry->length();
    if (CommitRows(*entry, index, result)) {
      ended.push_back(entry);
      continue;
    }
    entry->announced_step = std::max(entry->announced_step.value_or(0), divider_.steps() - 1);
    // The last token that a sequence may have is drawn, but needs no row.
    const size_t useful = entry->max_length() - entry->length() - 1;
    entry->drafts = drafts.empty() ? std::vector<int32_t>() : std::move(drafts[index]);
    if (entry->drafts.size() > useful) entry->drafts.resize(useful);
    if (entry->guide) entry->guide->Advance(entry->tokens().subspan(known), entry->drafts);
  }
  // The plan has the order of the running sequences, but for shallow ones, which cannot end.
  size_t removed = 0;
  batch_.RemoveRunningIf([&](const Entry& entry) {
    if (removed == ended.size() || ended[removed] != &entry) return false;
    ++removed;
    return true;
  });
  oldest_ = (oldest_ + 1) % steps_.size();
  --pending_;
}

bool Scheduler::CommitRows(Sequence& sequence, size_t index, const PassResult& result) {
  const Scoring& scoring = oldest().plan.scoring;
  kernels::PlannedSequence rows = oldest().plan.sequences[index];
  // It was planned before the previous step's accepted drafts were known.
  rows.first_position = sequence.cache.computed;
  control::Progress& progress = AddProgress(sequence);
  if (!std::exchange(sequence.started, true)) {
    progress.set_cached_tokens(rows.first_position);
    progress.set_fetched_tokens(sequence.cache.fetched);
    if (cache_.prefix_caching()) {
      report().set_prefix_query_tokens(report().prefix_query_tokens() + sequence.length());
      report().set_prefix_hit_tokens(report().prefix_hit_tokens() + rows.first_position -
                                     sequence.cache.fetched);
    }
  }

  const control::Decoding& decoding = sequence.decoding();
  bool finite = true;
  size_t prompt_row = oldest().members[index].first_prompt_row;
  for (; sequence.next_scored < EndOfPredictedPrompt(sequence, rows); ++sequence.next_scored) {
    const std::span<const kernels::TokenScore> scores =
        ScoresOf(prompt_row++, scoring.prompt_top, result.prompt_scores);
    finite &= scores.front().token != kernels::kNoToken;
    CopyScores(scores, decoding.prompt_logprobs(), *progress.add_prompt_logprobs());
  }
  if (!finite || !CommitTokens(sequence, index, result, progress)) {
    progress.set_error(
        "the model's logits are not finite; its weights may be corrupt, or its keys and values "
        "may have overflowed a float16 KV cache (try --kv-cache-dtype bfloat16)");
    return true;
  }
  const int computed = std::min(rows.first_position + rows.row_count, sequence.length() - 1);
  progress.set_computed(computed);
  cache_.Commit(sequence.tokens().first(computed + cache_.lookahead()), sequence.cache);
  return progress.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
}

bool Scheduler::CommitTokens(Sequence& sequence, size_t index, const PassResult& result,
                             control::Progress& progress) {
  const StepPlan& plan = oldest().plan;
  const kernels::PlannedSequence& planned = plan.sequences[index];
  const std::span<const int32_t> tokens = VerifiedTokens(planned, sequence.drafts, result);
  if (tokens.empty()) return true;
  if (tokens.front() == kernels::kNoToken) return false;

  progress.set_drafted(planned.draw_count - 1);
  progress.set_accepted(static_cast<int32_t>(tokens.size()) - 1);
  for (int drafted = 0; drafted < std::ssize(tokens); ++drafted) {
    const int32_t token = tokens[drafted];
    progress.add_tokens(token);
    if (sequence.decoding().has_logprobs()) {
      CopyScores(
          ScoresOf(planned.first_draw + drafted, plan.scoring.drawn_top, result.sampled_scores),
          sequence.decoding().logprobs(), *progress.add_logprobs());
    }
    progress.set_finish_reason(sequence.Append(token));
    if (sequence.guide && sequence.guide->cursor().Ends(token)) {
      progress.set_finish_reason(v1::FINISH_REASON_STOP);
    }
    if (progress.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) break;
  }
  return true;
}

void Scheduler::EndFailedGrammars() {
  batch_.RemoveIf([&](const Entry& entry) {
    const absl::Status status = entry.guide ? entry.guide->status() : absl::OkStatus();
    if (status.ok()) return false;
    control::Progress& progress = AddProgress(entry);
    progress.set_error(std::string(Message(status)));
    progress.set_invalid_request(absl::IsInvalidArgument(status));
    return true;
  });
}

std::optional<control::StepReport> Scheduler::TakeReport() {
  EndFailedGrammars();
  if (report_) {
    report_->set_preemptions(report_->preempted_size());
    control::Load& load = *report_->mutable_load();
    load.set_running(static_cast<int32_t>(batch_.running().size()));
    load.set_waiting(static_cast<int32_t>(batch_.waiting().size()));
    load.set_cache_usage(cache_.usage());
    // Were this to depend on who waits, a request would find room wherever it is not.
    const int promised = batch_.PromisedBlocks(StepDivider::kGrowthTokens);
    load.set_free_cache_tokens(int64_t{cache_.FreeBlocks() - promised} * cache_.block_tokens());
  }
  return std::exchange(report_, std::nullopt);
}

control::Progress& Scheduler::AddProgress(const Sequence& sequence) {
  control::Progress& progress = *report().add_progress();
  *progress.mutable_id() = sequence.id();
  progress.set_position(sequence.length());
  return progress;
}

control::StepReport& Scheduler::report() { return report_ ? *report_ : report_.emplace(); }

}  // namespace conclave::worker
