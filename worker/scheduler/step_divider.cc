#include "worker/scheduler/step_divider.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "worker/guidance/guide.h"

namespace conclave::worker {
namespace {

// Seniority gets one of so many parts of a step's prefill.
constexpr int kParts = 4;
// A prompt of more steps than this does not take the last slot from short ones.
constexpr int kStepsOfALongPrompt = 4;
// While room is held for a prompt, only those that are this many times smaller pass it.
constexpr int kPassingRatio = 4;
// Making room in the cache for another may throw away one of so many computed rows.
constexpr int kRowsForEachWasted = 20;
// Each refusal walks a prompt's blocks, so a step makes only so many, and repeats them only so
// often while nothing changes.
constexpr int kMostRefusals = 32;
constexpr int kStepsBetweenRetries = 16;

// Even if the pending step finishes it.
bool HasUncommittedPrompt(const Entry& entry) { return entry.length() - entry.cache.computed > 1; }

// Rounded up, so that prompts of about one size keep their order.
int64_t RoundedSize(int tokens) { return std::bit_ceil(static_cast<uint32_t>(tokens)); }

}  // namespace

int StepDivider::free_slots() const {
  return std::min(limits_.max_sequences, limits_.max_step_tokens) -
         static_cast<int>(batch_.running().size());
}

bool StepDivider::is_settled() const {
  return batch_.waiting().empty() ||
         (batch_.changes() == settled_changes_ && steps_ < settled_until_);
}

void StepDivider::OnCommit(int rows) {
  ++steps_;
  const int64_t most_saved = int64_t{kStepsOfALongPrompt} * limits_.max_step_tokens;
  waste_allowed_ = std::min(waste_allowed_ + rows, kRowsForEachWasted * most_saved);
}

bool StepDivider::Divide(std::optional<int> pending_depth) {
  pending_depth_ = pending_depth;
  needs_commit_ = false;
  for (const std::unique_ptr<Entry>& entry : batch_.running()) entry->grant = {};
  rows_left_ = limits_.max_step_tokens;
  door_ = {};
  GrantDecodes();
  const bool has_prompts = std::ranges::any_of(
      batch_.running(), [](const auto& entry) { return HasUncommittedPrompt(*entry); });
  if (needs_commit_) return false;
  if (!has_prompts && is_settled()) return true;

  const uint64_t changes = batch_.changes();
  const bool was_closed = door_.closed;
  GrantPrefills();
  GrantDecodes();
  settled_changes_ = changes;
  if (needs_commit_ || has_prompts || was_closed || door_.saw_unready || batch_.running().empty()) {
    settled_until_ = 0;
  } else {
    settled_until_ = free_slots() > 0 || door_.refusals > 0 ? steps_ + kStepsBetweenRetries
                                                            : std::numeric_limits<int64_t>::max();
  }
  return !needs_commit_;
}

void StepDivider::GrantDecodes() {
  for (size_t next = 0; next < batch_.running().size() && rows_left_ > 0;) {
    Entry& entry = *batch_.running()[next++];
    if (entry.prefilling() || entry.grant.known > 0 || !entry.ready()) continue;
    if (entry.pending.catches_up && entry.known() >= entry.max_length()) continue;
    const uint64_t changes = batch_.changes();
    GrantOrPreempt(entry, 1);
    if (batch_.changes() != changes) next = 0;
  }
}

int StepDivider::UsableDrafts(const Entry& entry) const {
  if (entry.pending.known == 0) {
    return entry.guide ? entry.guide->cursor().allowed_drafts()
                       : static_cast<int>(entry.drafts.size());
  }
  // The last token that a sequence may have is drawn, but needs no row.
  const int useful = entry.max_length() - entry.known() - entry.pending.drafted - 1;
  return entry.pending.may_draft ? std::clamp(useful, 0, pending_depth_.value_or(0)) : 0;
}

bool StepDivider::Grant(Entry& entry, int known) {
  const int rows = rows_left_ + entry.grant.known + entry.grant.drafted;
  const auto reserve = [&](int length) {
    return batch_.cache().Reserve(length, entry.cache, {entry.computed(), entry.pending.reserved});
  };
  // The pending step may accept all of its drafts.
  const int end = entry.computed() + entry.pending.drafted + known;
  const bool catches_up = known == entry.owed();
  int drafted = std::min(UsableDrafts(entry), rows - known);
  const int reach = std::min(end + drafted + limits_.draft_room, entry.max_length());
  const bool may_draft = catches_up && reserve(reach);
  if (!may_draft) {
    // No sequence is preempted to make room for a guess.
    drafted = 0;
    if (!reserve(end)) return false;
  }
  entry.grant = {known, drafted, may_draft ? reach : end, catches_up, may_draft};
  rows_left_ = rows - known - drafted;
  return true;
}

void StepDivider::GrantOrPreempt(Entry& entry, int known) {
  while (entry.running && !Grant(entry, known)) {
    // Room that was just taken from one sequence is not given to another.
    door_.closed = true;
    if (!MayPreempt()) return;
    Preempt(*batch_.RankVictims().front().entry);
  }
}

bool StepDivider::MayPreempt() {
  needs_commit_ = pending_depth_.has_value();
  door_.closed |= needs_commit_;
  return !needs_commit_;
}

void StepDivider::Preempt(Entry& entry) {
  rows_left_ += entry.grant.known + entry.grant.drafted;
  batch_.Preempt(entry);
}

void StepDivider::GrantPrefills() {
  std::vector<Contender> contenders = FindContenders();
  if (contenders.empty()) return;
  Share all = {.work = limits_.prefill_work, .least_rows = kLeastPrefillRows};
  if (is_fcfs()) {
    all.rows = rows_left_;
    return Serve(contenders, all);
  }

  LeaveRowsForPrefill();
  const Share offered = {.rows = DivideRoundingUp(rows_left_, kParts),
                         .work = all.work / kParts,
                         .least_rows = all.least_rows / kParts,
                         .by_seniority = true};
  Share unused = offered;
  Serve(contenders, unused);

  all.rows = limits_.max_step_tokens;
  all.work -= offered.work - unused.work;
  all.least_rows -= std::min(offered.least_rows, offered.rows - unused.rows);
  door_.refusals = std::min(door_.refusals, 1);
  std::ranges::stable_sort(contenders, {}, [](const Contender& contender) {
    return std::pair(contender.entry->priority, contender.size);
  });
  Serve(contenders, all);
}

std::vector<StepDivider::Contender> StepDivider::FindContenders() {
  std::vector<Contender> contenders;
  for (const std::unique_ptr<Entry>& entry : batch_.running()) {
    if (!entry->prefilling() || !entry->ready()) continue;
    contenders.push_back({entry.get(), entry->call_served + RoundedSize(entry->owed())});
  }
  const auto running = std::ssize(contenders);

  CacheManager& cache = batch_.cache();
  struct Queued {
    int choices = 0;
    int64_t tokens = 0;
  };
  absl::flat_hash_map<uint64_t, Queued> by_call;
  for (const std::unique_ptr<Entry>& entry : batch_.waiting()) {
    if (door_.closed || (free_slots() <= 0 && !batch_.MayDisplace(*entry))) continue;
    const Batch::Call& call = batch_.CallOf(*entry);
    Queued alone;
    Queued& queued = call.waiting > 1 ? by_call[entry->call] : alone;
    // No step could admit more of them.
    if (queued.choices == limits_.max_sequences) continue;
    if (!entry->ready()) {
      door_.saw_unready = true;
      continue;
    }
    entry->likely_cached =
        cache.GuessPrefix(entry->tokens().first(entry->reusable() + cache.lookahead()),
                          entry->likely_cached, entry->cache);
    const int uncached = entry->length() - entry->likely_cached;
    contenders.push_back({entry.get(), call.served + queued.tokens + RoundedSize(uncached)});
    ++queued.choices;
    queued.tokens += uncached;
  }
  std::ranges::inplace_merge(contenders, contenders.begin() + running,
                             [&](const Contender& left, const Contender& right) {
                               return batch_.IsSenior(*left.entry, *right.entry);
                             });
  return contenders;
}

void StepDivider::LeaveRowsForPrefill() {
  const int wanted = DivideRoundingUp(limits_.max_step_tokens, kParts);
  if (rows_left_ >= wanted) return;
  for (const auto [entry, elders] : batch_.RankVictims()) {
    rows_left_ += std::exchange(entry->grant.drafted, 0);
    if (elders > 0) rows_left_ += std::exchange(entry->grant, {}).known;
    if (rows_left_ >= wanted) return;
  }
}

void StepDivider::Serve(const std::vector<Contender>& contenders, Share& share) {
  for (const Contender& contender : contenders) {
    if (share.rows == 0 || rows_left_ == 0) return;
    Entry& entry = *contender.entry;
    entry.running ? ServeRunning(entry, share) : ServeWaiting(entry, share);
  }
}

int StepDivider::RowsFor(const Entry& entry, int computed, const Share& share) const {
  const int position = computed + entry.grant.known;
  int rows = std::min({entry.length() - position, share.rows, rows_left_});
  const int threshold = limits_.scheduling.long_prefill_token_threshold();
  if (threshold > 0 && batch_.running().size() + batch_.waiting().size() > 1) {
    rows = std::min(rows, threshold - entry.grant.known);
  }
  return std::max(RowsWithin(share.work, position, rows), std::min(rows, share.least_rows));
}

void StepDivider::Share::Spend(int position, int count) {
  rows -= count;
  work -= PrefillWork(position, count);
  least_rows = std::max(0, least_rows - count);
}

void StepDivider::ServeRunning(Entry& entry, Share& share) {
  // The other share may just have admitted it.
  if (entry.cache.fetch) return;
  const int had = entry.grant.known;
  const int rows = RowsFor(entry, entry.computed(), share);
  if (rows == 0) return;
  GrantOrPreempt(entry, had + rows);
  if (entry.running) share.Spend(entry.computed() + had, rows);
}

void StepDivider::ServeWaiting(Entry& entry, Share& share) {
  if (!MayTakeSlot(entry, share)) return;
  CacheManager& cache = batch_.cache();
  // Without its windows, a prefix may have to be computed from its start.
  const int hit = cache.HasWindowsAt(entry.likely_cached, entry.cache) ? entry.likely_cached : 0;
  const int likely_rows = RowsFor(entry, hit, share);
  if (likely_rows == 0) return;
  // The next commit gives it a longer hit.
  if (pending_depth_ && FindForerunner(entry, entry.likely_cached + cache.block_tokens(),
                                       /*is_pending=*/true) != nullptr) {
    return;
  }
  const bool finishes_prefill = hit + likely_rows == entry.length();
  if (!finishes_prefill) {
    // Its turn is better spent on the one that will give it a longer hit.
    Entry* forerunner = FindForerunner(entry, entry.likely_cached + cache.block_tokens());
    if (forerunner == nullptr && hit < entry.likely_cached) {
      forerunner = FindForerunner(entry, entry.likely_cached);
    }
    if (forerunner != nullptr) {
      if (forerunner->prefilling()) ServeRunning(*forerunner, share);
      return;
    }
    if (!MayBeginInPart(entry)) return;
  }

  cache.ClaimPrefix(entry.tokens().first(entry.reusable() + cache.lookahead()), entry.cache);
  // A sequence that fetches takes its slot and its room now, and its rows once the pages are there.
  const bool fetches = entry.cache.fetch != nullptr;
  const bool follows_fetch = cache.WouldFetchTwice(entry.cache);
  const int rows = RowsFor(entry, entry.cache.computed, share);
  if (rows == 0 || follows_fetch || !MakeRoom(entry, finishes_prefill) ||
      !(fetches ? cache.BeginFetch(entry.cache) : Grant(entry, rows))) {
    cache.Release(entry.cache);
    door_.closed |= is_fcfs();
    ++door_.refusals;
    return;
  }
  if (!fetches) share.Spend(entry.cache.computed, rows);
  batch_.Admit(entry);
  if (free_slots() == 0) seniority_went_last_ = share.by_seniority;
}

bool StepDivider::MayTakeSlot(const Entry& entry, const Share& share) const {
  if (door_.closed || door_.refusals >= kMostRefusals) return false;
  if (door_.held_for_it && batch_.IsSenior(*door_.kept_out, entry) &&
      entry.length() > door_.kept_out->length() / kPassingRatio) {
    return false;
  }
  if (free_slots() <= 0) return batch_.MayDisplace(entry);
  return free_slots() > 1 || !share.by_seniority || !seniority_went_last_;
}

bool StepDivider::MayBeginInPart(const Entry& entry) const {
  const int many_tokens = kStepsOfALongPrompt * limits_.max_step_tokens;
  const auto is_long = [&](const Entry& some) {
    return some.length() > limits_.long_prompt_tokens;
  };
  int partial = 0;
  int long_partial = 0;
  bool follows_long_prompt = false;
  for (const std::unique_ptr<Entry>& other : batch_.running()) {
    if (!other->prefilling() || other->grant.known == other->owed()) continue;
    ++partial;
    if (is_long(*other)) ++long_partial;
    follows_long_prompt |= other->owed() > many_tokens && other->priority <= entry.priority;
  }
  if (follows_long_prompt && free_slots() == 1 && !is_fcfs() &&
      entry.length() - entry.likely_cached > many_tokens) {
    return false;
  }
  const auto is_under = [](int count, int limit) { return limit == 0 || count < limit; };
  const control::Scheduling& flags = limits_.scheduling;
  return is_under(partial, flags.max_num_partial_prefills()) &&
         (!is_long(entry) || is_under(long_partial, flags.max_long_partial_prefills()));
}

Entry* StepDivider::FindForerunner(const Entry& entry, int length, bool is_pending) const {
  const CacheManager& cache = batch_.cache();
  if (!cache.prefix_caching() || length > entry.reusable()) return nullptr;
  const std::span<const int32_t> wanted = entry.tokens().first(length + cache.lookahead());
  for (const std::unique_ptr<Entry>& other : batch_.running()) {
    if (is_pending && other->computed() < length) continue;
    if (HasUncommittedPrompt(*other) && other->cache.computed < length &&
        other->length() >= std::ssize(wanted) && other->cache.scope == entry.cache.scope &&
        std::ranges::equal(wanted, other->tokens().first(wanted.size())) && other->ready()) {
      return other.get();
    }
  }
  return nullptr;
}

bool StepDivider::MakeRoom(Entry& entry, bool finishes_prefill) {
  const CacheManager& cache = batch_.cache();
  const bool is_short =
      finishes_prefill && !entry.started && entry.length() <= limits_.max_step_tokens;
  // Starting a prompt that cannot finish would only have it preempted, and so would packing the
  // cache with whatever fits. With a very short call there is little to lose.
  const bool risks_little = is_short && entry.length() <= limits_.max_step_tokens / kParts &&
                            batch_.CallOf(entry).running == 0;
  const bool leaves_margin = batch_.waiting().front().get() != &entry && !risks_little;
  Batch::Lack lack = {.slots = 1 - free_slots(), .growth = leaves_margin ? kGrowthTokens : 0};
  lack.blocks = cache.MissingBlocks(entry.cache, entry.length()) +
                batch_.PromisedBlocks(lack.growth) - cache.FreeBlocks();
  // What a long prompt needs only several steps from now may be lent to a new and short one.
  if (is_short) {
    const int next_step = DivideRoundingUp(limits_.max_step_tokens, cache.block_tokens());
    lack.blocks -= std::clamp(batch_.PromisedBlocks(0) - next_step, 0, std::max(lack.blocks, 0));
  }
  if (lack.blocks <= 0 && lack.slots <= 0) return true;

  auto victims = batch_.FindVictims(entry, lack, Batch::Claim::kOnLargerCalls);
  if (!victims && lack.blocks > 0) victims = ClaimBySeniority(entry, lack);
  if (!victims) return false;
  // A victim that gives up only its slot finds its pages again.
  const bool wastes = lack.blocks > 0 && !batch_.Outranks(entry, *victims->back());
  if ((wastes && waste_allowed_ < 0) || !MayPreempt()) return false;
  if (wastes) {
    for (const Entry* victim : *victims) {
      waste_allowed_ -= int64_t{kRowsForEachWasted} * victim->cache.computed;
    }
  }
  for (Entry* victim : *victims) Preempt(*victim);
  return true;
}

std::optional<std::vector<Entry*>> StepDivider::ClaimBySeniority(Entry& entry, Batch::Lack lack) {
  // A call that has a choice running is not being starved.
  if (is_fcfs() || batch_.CallOf(entry).running > 0) return std::nullopt;
  if (door_.kept_out != nullptr && !batch_.IsSenior(entry, *door_.kept_out)) return std::nullopt;
  door_.kept_out = &entry;
  auto victims = batch_.FindVictims(entry, lack, Batch::Claim::kOnNewerToo);
  door_.held_for_it = victims.has_value();
  if (!victims) return std::nullopt;
  if (!entry.kept_out_since) entry.kept_out_since = steps_;
  if (steps_ - *entry.kept_out_since < kStepsOfPatience) return std::nullopt;
  return victims;
}

}  // namespace conclave::worker
