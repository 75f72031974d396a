#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "base/status.h"
#include "worker/guidance/guide.h"
#include "worker/speculation/verifier.h"

namespace conclave {
namespace {

// The prompt tokens that these rows predict and that are still to be scored: [first, end).
std::pair<int, int> ScoredPromptTokens(const Sequence& sequence, const SequenceRows& rows) {
  return {sequence.next_scored,
          std::min(sequence.prompt_length(), rows.first_position + rows.row_count + 1)};
}

void CopyScore(const TokenScore& score, v1::Logprob& out) {
  out.set_token_id(score.token);
  out.set_logprob(score.logprob);
  out.set_rank(score.rank);
}

void CopyScores(std::span<const TokenScore> scores, int top, v1::TokenLogprobs& out) {
  CopyScore(scores.front(), *out.mutable_actual());
  for (const TokenScore& score : scores.subspan(1, top)) CopyScore(score, *out.add_top());
}

std::span<const TokenScore> ScoresOf(size_t row, const LogitRows& rows,
                                     std::span<const TokenScore> scores) {
  const size_t per_row = 1 + rows.top;
  return scores.subspan(row * per_row, per_row);
}

bool IsReady(const Sequence& sequence) { return !sequence.guide || sequence.guide->ready(); }

int UsableDrafts(const Sequence& sequence) {
  return sequence.guide ? sequence.guide->cursor().allowed_drafts()
                        : static_cast<int>(sequence.drafts.size());
}

// Adds the sequence's page tables, and rows for it that follow the plan's tokens.
SequenceRows AddRows(const Sequence& sequence, int first_position, int count, StepPlan& plan) {
  const SequenceRows rows{.first_row = static_cast<int32_t>(plan.tokens.size()),
                          .row_count = count,
                          .first_position = first_position,
                          .table_offset = static_cast<int32_t>(plan.page_tables.front().size())};
  plan.sequences.push_back(rows);
  for (size_t pool = 0; pool < plan.page_tables.size(); ++pool) {
    const std::vector<int32_t>& pages = sequence.cache.pages[pool];
    plan.page_tables[pool].insert(plan.page_tables[pool].end(), pages.begin(), pages.end());
  }
  return rows;
}

}  // namespace

Scheduler::Scheduler(CacheManager cache, SchedulerLimits limits)
    : cache_(std::move(cache)), limits_(limits) {
  plan_.page_tables.resize(cache_.pool_count());
  ahead_.page_tables.resize(cache_.pool_count());
}

void Scheduler::Add(const control::Submit& submit, std::shared_ptr<Guide> guide) {
  // A stream that resumes here is older than the queue, and its client is already reading.
  auto place = waiting_.end();
  while (place != waiting_.begin() && place[-1]->id().request() > submit.id().request()) --place;
  place = waiting_.insert(place, std::make_unique<Sequence>(submit));
  (*place)->guide = std::move(guide);
  report();
}

void Scheduler::Abort(const control::AttemptId& id) {
  const auto release_if_named = [&](const std::unique_ptr<Sequence>& sequence) {
    const bool named =
        sequence->id().request() == id.request() && sequence->id().attempt() == id.attempt();
    if (named) cache_.Release(sequence->cache);
    return named;
  };
  if (std::erase_if(running_, release_if_named) || std::erase_if(waiting_, release_if_named)) {
    report();
  }
}

void Scheduler::AbortAll() {
  for (const std::unique_ptr<Sequence>& sequence : running_) cache_.Release(sequence->cache);
  running_.clear();
  waiting_.clear();
  report_ = nullptr;
}

void Scheduler::AwaitGuides() {
  for (const std::unique_ptr<Sequence>& sequence : running_) {
    if (sequence->guide) sequence->guide->AwaitBriefly();
  }
}

const StepPlan& Scheduler::Plan() {
  plan_.Clear();
  planned_.clear();
  const size_t were_running = running_.size();
  PlanRunning();
  // Room that was just taken from one sequence is not given to another.
  if (running_.size() == were_running) AdmitWaiting();
  if (running_.size() > were_running) ExpectRunning();
  return plan_;
}

void Scheduler::ExpectRunning() {
  for (int pool = 0; pool < cache_.pool_count(); ++pool) {
    size_t entries = 0;
    for (const std::unique_ptr<Sequence>& sequence : running_) {
      entries += sequence->cache.pages[pool].capacity();
    }
    plan_.page_tables[pool].reserve(std::bit_ceil(entries));
    ahead_.page_tables[pool].reserve(std::bit_ceil(entries));
  }
}

bool Scheduler::IsSteady() const {
  const size_t count = running_.size();
  const bool each_decodes = count > 0 && plan_.tokens.size() == count &&
                            plan_.sequences.size() == count && plan_.sampling.size() == count;
  const bool may_admit = !waiting_.empty() && std::ssize(running_) < limits_.max_sequences;
  return each_decodes && !may_admit && std::ranges::all_of(planned_, [](const Sequence* sequence) {
           return !sequence->guide && sequence->length() + 1 < sequence->max_length();
         });
}

const StepPlan* Scheduler::PlanAhead() {
  if (!IsSteady()) return nullptr;
  ahead_.Clear();
  for (Sequence* sequence : planned_) {
    if (!cache_.Reserve(sequence->length() + 1, sequence->cache)) return nullptr;
    AddRows(*sequence, sequence->length(), 1, ahead_);
    ahead_.tokens.push_back(kNoToken);
  }
  return &ahead_;
}

bool Scheduler::ResolveAhead(const StepResult& result) {
  for (size_t index = 0; index < planned_.size(); ++index) {
    const int32_t token = result.sampled_tokens[index];
    if (token == kNoToken || planned_[index]->StopsAt(token)) return false;
    ahead_.tokens[index] = token;
  }
  return ahead_is_resolved_ = true;
}

// The draws are planned only now, because penalties depend on the tokens just committed.
void Scheduler::AdoptAhead() {
  CONCLAVE_CHECK(running_.size() == planned_.size());
  plan_.tokens.swap(ahead_.tokens);
  plan_.sequences.swap(ahead_.sequences);
  plan_.page_tables.swap(ahead_.page_tables);
  for (size_t index = 0; index < planned_.size(); ++index) {
    PlanOutputs(*planned_[index], plan_.sequences[index], /*may_draft=*/false);
  }
}

void Scheduler::PlanRunning() {
  for (size_t next = 0; next < running_.size() && budget() > 0;) {
    if (!IsReady(*running_[next]) || Schedule(*running_[next])) {
      ++next;
    } else {
      PreemptNewest();
    }
  }
}

void Scheduler::AdmitWaiting() {
  auto next = waiting_.begin();
  while (next != waiting_.end() && budget() > 0 && std::ssize(running_) < limits_.max_sequences) {
    Sequence& sequence = **next;
    if (!IsReady(sequence)) {
      ++next;
      continue;
    }
    // A row must be computed again if its logits are needed: the last one, and any still unscored.
    const bool scoring = sequence.next_scored < sequence.prompt_length();
    const int reusable = (scoring ? sequence.next_scored : sequence.length()) - 1;
    cache_.ClaimPrefix(sequence.tokens().first(reusable + cache_.lookahead()), sequence.cache);
    // Starting a prompt that cannot finish would only have it preempted.
    if (!cache_.HasRoomFor(sequence.cache, sequence.length()) || !Schedule(sequence)) {
      cache_.Release(sequence.cache);
      return;
    }
    sequence.ExpectOutput();
    cache_.Expect(sequence.max_length(), sequence.cache);
    running_.push_back(std::move(*next));
    next = waiting_.erase(next);
  }
}

bool Scheduler::Schedule(Sequence& sequence) {
  const int known = std::min(sequence.owed(), budget());
  const auto tokens = sequence.tokens().subspan(sequence.cache.computed, known);
  int drafted = std::min(UsableDrafts(sequence), budget() - known);
  const int reach =
      std::min(sequence.length() + drafted + limits_.draft_room, sequence.max_length());
  const bool may_draft = known == sequence.owed() && cache_.Reserve(reach, sequence.cache);
  if (!may_draft) {
    // No sequence is preempted to make room for a guess.
    drafted = 0;
    if (!cache_.Reserve(sequence.cache.computed + known, sequence.cache)) return false;
  }

  const SequenceRows rows = AddRows(sequence, sequence.cache.computed, known + drafted, plan_);
  planned_.push_back(&sequence);
  plan_.tokens.insert(plan_.tokens.end(), tokens.begin(), tokens.end());
  plan_.tokens.insert(plan_.tokens.end(), sequence.drafts.begin(),
                      sequence.drafts.begin() + drafted);
  PlanOutputs(sequence, rows, may_draft);
  return true;
}

void Scheduler::PlanOutputs(const Sequence& sequence, const SequenceRows& rows, bool may_draft) {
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
  plan_.draws.push_back({&sequence, static_cast<int>(plan_.sampling.size()), draws, may_draft});
  for (int drafted = 0; drafted < draws; ++drafted) {
    plan_.sampled.rows.push_back(row_before(sequence.length() + drafted));
    if (decoding.has_logprobs()) {
      plan_.sampled.top = std::max(plan_.sampled.top, decoding.logprobs());
    }
    const uint32_t* allowed = sequence.guide ? sequence.guide->cursor().mask(drafted) : nullptr;
    plan_.sampling.push_back(
        sequence.NextDraw(std::span(sequence.drafts).first(drafted), plan_.edits, allowed));
  }
}

void Scheduler::PreemptNewest() {
  cache_.Release(running_.back()->cache);
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  report().set_preemptions(report().preemptions() + 1);
}

void Scheduler::Commit(const StepResult& result, Drafts drafts) {
  if (plan_.empty()) return;
  size_t prompt_row = 0;
  // The plan has the order of `running_`.
  size_t index = 0;
  for (std::unique_ptr<Sequence>& sequence : running_) {
    if (index == planned_.size() || planned_[index] != sequence.get()) continue;
    const int known = sequence->length();
    if (CommitRows(index, result, prompt_row)) {
      cache_.Release(sequence->cache);
      sequence.reset();
    } else {
      // The last token that a sequence may have is drawn, but needs no row.
      const size_t useful = sequence->max_length() - sequence->length() - 1;
      sequence->drafts = drafts.empty() ? std::vector<int32_t>() : std::move(drafts[index]);
      if (sequence->drafts.size() > useful) sequence->drafts.resize(useful);
      if (sequence->guide)
        sequence->guide->Advance(sequence->tokens().subspan(known), sequence->drafts);
    }
    ++index;
  }
  std::erase(running_, nullptr);
  report().set_computed_tokens(report().computed_tokens() + std::ssize(plan_.tokens));
  plan_.Clear();
  if (std::exchange(ahead_is_resolved_, false)) AdoptAhead();
}

bool Scheduler::CommitRows(size_t index, const StepResult& result, size_t& prompt_row) {
  Sequence& sequence = *planned_[index];
  const SequenceRows& rows = plan_.sequences[index];
  control::Progress& progress = *report().add_progress();
  *progress.mutable_id() = sequence.id();
  progress.set_position(sequence.length());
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
    const std::span<const TokenScore> scores =
        ScoresOf(prompt_row++, plan_.prompt, result.prompt_scores);
    finite &= scores.front().token != kNoToken;
    CopyScores(scores, decoding.prompt_logprobs(), *progress.add_prompt_logprobs());
  }
  if (!finite || !CommitTokens(index, result, progress)) {
    progress.set_error(
        "the model's logits are not finite; its weights may be corrupt, or its keys and values "
        "may have overflowed a float16 cache (try --kv-cache-dtype bfloat16)");
    return true;
  }
  const int computed = std::min(rows.first_position + rows.row_count, sequence.length() - 1);
  cache_.Commit(sequence.tokens().first(computed + cache_.lookahead()), sequence.cache);
  return progress.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
}

bool Scheduler::CommitTokens(size_t index, const StepResult& result, control::Progress& progress) {
  Sequence& sequence = *planned_[index];
  const SequenceDraws& draws = plan_.draws[index];
  const std::span<const int32_t> tokens = VerifiedTokens(draws, plan_, result);
  if (tokens.empty()) return true;
  if (tokens.front() == kNoToken) return false;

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
  const auto end_if_failed = [&](const std::unique_ptr<Sequence>& sequence) {
    const absl::Status status = sequence->guide ? sequence->guide->status() : absl::OkStatus();
    if (status.ok()) return false;
    control::Progress& progress = *report().add_progress();
    *progress.mutable_id() = sequence->id();
    progress.set_position(sequence->length());
    progress.set_error(std::string(Message(status)));
    progress.set_invalid_request(absl::IsInvalidArgument(status));
    cache_.Release(sequence->cache);
    return true;
  };
  std::erase_if(running_, end_if_failed);
  std::erase_if(waiting_, end_if_failed);
}

control::StepReport* Scheduler::TakeReport() {
  EndFailedGrammars();
  if (report_ != nullptr) {
    control::Load& load = *report_->mutable_load();
    load.set_running(static_cast<int32_t>(running_.size()));
    load.set_waiting(static_cast<int32_t>(waiting_.size()));
    load.set_cache_usage(cache_.usage());
  }
  return std::exchange(report_, nullptr);
}

control::StepReport& Scheduler::report() {
  if (report_ == nullptr) report_ = &report_memory_.Renew();
  return *report_;
}

}  // namespace conclave
