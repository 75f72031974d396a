#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/status.h"
#include "worker/guidance/guide.h"
#include "worker/plan/verifier.h"

namespace conclave::worker {
namespace {

// The prompt tokens that these rows predict and that are still to be scored: [first, end).
std::pair<int, int> ScoredPromptTokens(const Sequence& sequence,
                                       const kernels::SequenceRows& rows) {
  return {sequence.next_scored,
          std::min(sequence.prompt_length(), rows.first_position + rows.row_count + 1)};
}

void CopyScore(const kernels::TokenScore& score, v1::Logprob& out) {
  out.set_token_id(score.token);
  out.set_logprob(score.logprob);
  out.set_rank(score.rank);
}

void CopyScores(std::span<const kernels::TokenScore> scores, int top, v1::TokenLogprobs& out) {
  CopyScore(scores.front(), *out.mutable_actual());
  for (const kernels::TokenScore& score : scores.subspan(1, top)) CopyScore(score, *out.add_top());
}

std::span<const kernels::TokenScore> ScoresOf(size_t row, const LogitRows& rows,
                                              std::span<const kernels::TokenScore> scores) {
  const size_t per_row = 1 + rows.top;
  return scores.subspan(row * per_row, per_row);
}

// Adds the sequence's page tables, and rows for it that follow the plan's tokens.
kernels::SequenceRows AddRows(const Sequence& sequence, int first_position, int count,
                              StepPlan& plan) {
  const kernels::SequenceRows rows{
      .first_row = static_cast<int32_t>(plan.tokens.size()),
      .row_count = count,
      .first_position = first_position,
      .table_offset = static_cast<int32_t>(plan.page_tables.front().size())};
  plan.sequences.push_back(rows);
  for (int row = 0; row < count; ++row) plan.positions.push_back(first_position + row);
  for (size_t pool = 0; pool < plan.page_tables.size(); ++pool) {
    const std::vector<int32_t>& pages = sequence.cache.pages[pool];
    plan.page_tables[pool].insert(plan.page_tables[pool].end(), pages.begin(), pages.end());
  }
  return rows;
}

}  // namespace

Scheduler::Scheduler(CacheManager cache, SchedulerLimits limits)
    : limits_(std::move(limits)), batch_(std::move(cache), limits_.scheduling.policy()) {
  plan_.page_tables.resize(cache_.pool_count());
  ahead_.page_tables.resize(cache_.pool_count());
}

void Scheduler::Add(const control::Submit& submit, std::shared_ptr<Guide> guide) {
  auto entry = std::make_unique<Entry>(submit);
  entry->guide = std::move(guide);
  batch_.Add(std::move(entry));
  report();
}

void Scheduler::Abort(const control::AttemptId& id) {
  if (batch_.Remove(id)) report();
}

void Scheduler::AbortAll() {
  batch_.RemoveIf([](const Entry& /*entry*/) { return true; });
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
  plan_.Clear();
  planned_.clear();
  divider_.Divide();
  for (const std::unique_ptr<Entry>& entry : batch_.running()) {
    if (entry->grant.known > 0) Schedule(*entry);
  }
  for (const control::AttemptId& id : batch_.preempted()) *report().add_preempted() = id;
  batch_.preempted().clear();
  return plan_;
}

bool Scheduler::AnnounceNewcomers() {
  bool any = false;
  for (Entry* entry : planned_) {
    if (std::exchange(entry->reported_at, divider_.steps()) == divider_.steps()) continue;
    AddProgress(*entry);
    any = true;
  }
  return any;
}

bool Scheduler::IsSteady() const {
  const size_t count = batch_.running().size();
  const bool each_decodes = count > 0 && plan_.tokens.size() == count &&
                            plan_.sequences.size() == count && plan_.sampling.size() == count;
  return each_decodes && divider_.StaysSettled() &&
         std::ranges::all_of(planned_, [](const Sequence* sequence) {
           return !sequence->guide && sequence->length() + 1 < sequence->max_length();
         });
}

const StepPlan* Scheduler::PlanAhead() {
  if (!IsSteady()) return nullptr;
  ahead_.Clear();
  for (Sequence* sequence : planned_) {
    if (!cache_.Reserve(sequence->length() + 1, sequence->cache)) return nullptr;
    AddRows(*sequence, sequence->length(), 1, ahead_);
    ahead_.tokens.push_back(kernels::kNoToken);
  }
  return &ahead_;
}

bool Scheduler::ResolveAhead(const StepResult& result) {
  for (size_t index = 0; index < planned_.size(); ++index) {
    const int32_t token = result.sampled_tokens[index];
    if (token == kernels::kNoToken || planned_[index]->StopsAt(token)) return false;
    ahead_.tokens[index] = token;
  }
  return ahead_is_resolved_ = true;
}

// The draws are planned only now, because penalties depend on the tokens just committed.
void Scheduler::AdoptAhead() {
  CONCLAVE_CHECK(batch_.running().size() == planned_.size());
  std::swap(plan_, ahead_);
  for (size_t index = 0; index < planned_.size(); ++index) {
    PlanOutputs(*planned_[index], plan_.sequences[index], /*may_draft=*/false);
  }
}

void Scheduler::Schedule(Entry& entry) {
  const auto [known, drafted, may_draft] = entry.grant;
  const auto tokens = entry.tokens().subspan(entry.cache.computed, known);
  const kernels::SequenceRows rows = AddRows(entry, entry.cache.computed, known + drafted, plan_);
  planned_.push_back(&entry);
  plan_.tokens.insert(plan_.tokens.end(), tokens.begin(), tokens.end());
  plan_.tokens.insert(plan_.tokens.end(), entry.drafts.begin(), entry.drafts.begin() + drafted);
  if (entry.prefilling()) plan_.prefill_work += PrefillWork(entry.cache.computed, known);
  PlanOutputs(entry, rows, may_draft);
}

void Scheduler::PlanOutputs(const Sequence& sequence, const kernels::SequenceRows& rows,
                            bool may_draft) {
  const control::Decoding& decoding = sequence.decoding();
  const auto row_before = [&](int position) {
    return rows.first_row + position - 1 - rows.first_position;
  };
  const auto [first, end] = ScoredPromptTokens(sequence, rows);
  for (int position = first; position < end; ++position) {
    plan_.prompt.rows.push_back(row_before(position));
    plan_.prompt.top = std::max(plan_.prompt.top, decoding.prompt_logprobs());
    plan_.prompt_targets.push_back(sequence.tokens()[position]);
  }

  const int draws = std::max(0, rows.row_count - sequence.owed() + 1);
  plan_.draws.push_back({static_cast<int>(plan_.sampling.size()), draws, may_draft});
  for (int drafted = 0; drafted < draws; ++drafted) {
    plan_.sampled.rows.push_back(row_before(sequence.length() + drafted));
    if (decoding.has_logprobs()) {
      plan_.sampled.top = std::max(plan_.sampled.top, decoding.logprobs());
    }
    const bool is_masked = sequence.guide != nullptr;
    if (is_masked) {
      const std::span<const uint32_t> mask = sequence.guide->cursor().mask(drafted);
      plan_.masked_draws.push_back(static_cast<int32_t>(plan_.sampling.size()));
      plan_.masks.insert(plan_.masks.end(), mask.begin(), mask.end());
    }
    plan_.sampling.push_back(
        sequence.NextDraw(std::span(sequence.drafts).first(drafted), plan_.edits, is_masked));
  }
}

void Scheduler::Commit(const StepResult& result, Drafts drafts) {
  if (plan_.empty()) return;
  divider_.OnCommit(static_cast<int>(plan_.tokens.size()));
  size_t prompt_row = 0;
  // The plan has the order of the running sequences.
  size_t next = 0;
  batch_.RemoveRunningIf([&](Entry& entry) {
    if (next == planned_.size() || planned_[next] != &entry) return false;
    const size_t index = next++;
    const int known = entry.length();
    if (CommitRows(index, result, prompt_row)) return true;
    entry.reported_at = divider_.steps();
    // The last token that a sequence may have is drawn, but needs no row.
    const size_t useful = entry.max_length() - entry.length() - 1;
    entry.drafts = drafts.empty() ? std::vector<int32_t>() : std::move(drafts[index]);
    if (entry.drafts.size() > useful) entry.drafts.resize(useful);
    if (entry.guide) entry.guide->Advance(entry.tokens().subspan(known), entry.drafts);
    return false;
  });
  report().set_computed_tokens(report().computed_tokens() + std::ssize(plan_.tokens));
  plan_.Clear();
  if (std::exchange(ahead_is_resolved_, false)) AdoptAhead();
}

bool Scheduler::CommitRows(size_t index, const StepResult& result, size_t& prompt_row) {
  Sequence& sequence = *planned_[index];
  const kernels::SequenceRows& rows = plan_.sequences[index];
  control::Progress& progress = AddProgress(sequence);
  if (!std::exchange(sequence.started, true)) {
    progress.set_cached_tokens(rows.first_position);
    if (cache_.prefix_caching()) {
      report().set_prefix_query_tokens(report().prefix_query_tokens() + sequence.length());
      report().set_prefix_hit_tokens(report().prefix_hit_tokens() + rows.first_position);
    }
  }

  const control::Decoding& decoding = sequence.decoding();
  bool finite = true;
  for (const int end = ScoredPromptTokens(sequence, rows).second; sequence.next_scored < end;
       ++sequence.next_scored) {
    const std::span<const kernels::TokenScore> scores =
        ScoresOf(prompt_row++, plan_.prompt, result.prompt_scores);
    finite &= scores.front().token != kernels::kNoToken;
    CopyScores(scores, decoding.prompt_logprobs(), *progress.add_prompt_logprobs());
  }
  if (!finite || !CommitTokens(index, result, progress)) {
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

bool Scheduler::CommitTokens(size_t index, const StepResult& result, control::Progress& progress) {
  Sequence& sequence = *planned_[index];
  const SequenceDraws& draws = plan_.draws[index];
  const std::span<const int32_t> tokens = VerifiedTokens(draws, plan_, result);
  if (tokens.empty()) return true;
  if (tokens.front() == kernels::kNoToken) return false;

  progress.set_drafted(draws.count - 1);
  progress.set_accepted(static_cast<int32_t>(tokens.size()) - 1);
  for (int drafted = 0; drafted < std::ssize(tokens); ++drafted) {
    const int32_t token = tokens[drafted];
    progress.add_tokens(token);
    if (sequence.decoding().has_logprobs()) {
      CopyScores(ScoresOf(draws.first + drafted, plan_.sampled, result.sampled_scores),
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
