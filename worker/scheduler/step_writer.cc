#include "worker/scheduler/step_writer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "worker/guidance/guide.h"
#include "worker/scheduler/prefill_pace.h"

namespace conclave::worker {
namespace {

void UpdateSlot(Entry& entry, StepPlan& plan) {
  CacheLease& lease = entry.cache;
  const auto send = [&](int pool, int place) {
    plan.page_changes[pool].push_back({entry.slot, place, lease.pages[pool][place]});
  };
  if (std::exchange(entry.has_filled_slot, true)) {
    for (const auto& [pool, place] : lease.changes) send(pool, place);
  } else {
    for (int pool = 0; pool < std::ssize(lease.pages); ++pool) {
      for (int place = 0; place < std::ssize(lease.pages[pool]); ++place) send(pool, place);
    }
    if (entry.is_edited()) plan.slot_edits.push_back(entry.EditsFor(entry.slot));
  }
  lease.changes.clear();
}

void AddRows(const Entry& entry, kernels::PlannedSequence& planned, StepPlan& plan) {
  for (int row = 0; row < planned.row_count; ++row) {
    plan.positions.push_back(planned.first_position + row);
  }
  if (planned.resumes) return plan.tokens.resize(plan.positions.size(), kernels::kNoToken);
  const Entry::Grant& grant = entry.grant;
  const auto tokens = entry.tokens().subspan(planned.first_position);
  plan.tokens.insert(plan.tokens.end(), tokens.begin(), tokens.begin() + grant.known);
  plan.tokens.insert(plan.tokens.end(), entry.drafts.begin(), entry.drafts.begin() + grant.drafted);
  if (!grant.catches_up) planned.next_token = tokens[grant.known];
  if (entry.prefilling()) plan.prefill_work += PrefillWork(planned.first_position, grant.known);
}

void AddDraws(const Entry& entry, kernels::PlannedSequence& planned, StepPlan& plan) {
  planned.draw_count = 1 + entry.grant.drafted;
  plan.draws += planned.draw_count;
  if (entry.grant.may_draft) planned.chain = plan.chains++;
  if (entry.decoding().has_logprobs()) {
    plan.scoring.drawn_top = std::max(plan.scoring.drawn_top, entry.decoding().logprobs());
  }
  for (int drafted = 0; entry.guide && drafted < planned.draw_count; ++drafted) {
    const std::span<const uint32_t> mask = entry.guide->cursor().mask(drafted);
    if (drafted == 0) planned.first_mask = static_cast<int32_t>(plan.masks.size() / mask.size());
    plan.masks.insert(plan.masks.end(), mask.begin(), mask.end());
  }
}

void AddPromptScores(const Entry& entry, const kernels::PlannedSequence& planned,
                     Scoring& scoring) {
  // A pending step scores those that its rows predict.
  const int first = std::max(entry.next_scored, planned.first_position + 1);
  for (int position = first; position < EndOfPredictedPrompt(entry, planned); ++position) {
    scoring.prompt_rows.push_back(planned.first_row + position - 1 - planned.first_position);
    scoring.prompt_targets.push_back(entry.tokens()[position]);
    scoring.prompt_top = std::max(scoring.prompt_top, entry.decoding().prompt_logprobs());
  }
}

}  // namespace

void AddToPlan(Entry& entry, StepPlan& plan) {
  kernels::PlannedSequence& planned = plan.sequences.emplace_back(
      kernels::PlannedSequence{.slot = entry.slot,
                               .first_row = static_cast<int32_t>(plan.tokens.size()),
                               .row_count = entry.grant.known + entry.grant.drafted,
                               .first_position = entry.computed(),
                               .first_draw = plan.draws,
                               .last_position = entry.max_length() - 1,
                               .resumes = entry.pending.catches_up,
                               .is_edited = entry.is_edited(),
                               .is_biased = entry.is_biased(),
                               .sampling = entry.sampling()});
  UpdateSlot(entry, plan);
  AddRows(entry, planned, plan);
  if (entry.grant.catches_up) AddDraws(entry, planned, plan);
  AddPromptScores(entry, planned, plan.scoring);
}

bool IsShallow(const Entry& entry, int reach) {
  if (reach == 0 || entry.next_scored < entry.prompt_length()) return false;
  const int first = entry.computed();
  const int end = first + entry.grant.known;
  const auto matters_at = [&](int point) { return first < point && end > point - reach; };
  return !matters_at(entry.known()) && std::ranges::none_of(entry.cache.snapshots, matters_at);
}

int EndOfPredictedPrompt(const Sequence& sequence, const kernels::PlannedSequence& rows) {
  return std::min(sequence.prompt_length(), rows.first_position + rows.row_count + 1);
}

}  // namespace conclave::worker
