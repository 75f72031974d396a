#include "worker/scheduler/batch.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <tuple>

#include "worker/guidance/guide.h"

namespace conclave::worker {
namespace {

std::pair<uint64_t, uint64_t> KeyOf(const control::AttemptId& id) {
  return {id.request(), id.attempt()};
}

}  // namespace

bool Entry::ready() const { return !cache.fetch && (!guide || guide->ready()); }

int64_t Batch::ClassOf(const Entry& entry) const {
  return policy_ == control::Scheduling::POLICY_PRIORITY ? entry.priority : 0;
}

// Request ids grow with time, so a stream that resumes here is ahead of the queue.
bool Batch::IsSenior(const Entry& left, const Entry& right) const {
  return std::pair(ClassOf(left), left.id().request()) <
         std::pair(ClassOf(right), right.id().request());
}

template <typename Entries>
void Batch::Insert(std::unique_ptr<Entry> entry, Entries& entries) {
  const auto place = std::ranges::partition_point(
      entries, [&](const std::unique_ptr<Entry>& other) { return !IsSenior(*entry, *other); });
  entries.insert(place, std::move(entry));
  ++changes_;
}

template <typename Entries>
std::unique_ptr<Entry> Batch::Extract(const Entry& entry, Entries& entries) {
  const auto peers = std::ranges::partition_point(
      entries, [&](const std::unique_ptr<Entry>& other) { return IsSenior(*other, entry); });
  const auto place = std::ranges::find(peers, entries.end(), &entry, &std::unique_ptr<Entry>::get);
  std::unique_ptr<Entry> extracted = std::move(*place);
  entries.erase(place);
  return extracted;
}

void Batch::Add(std::unique_ptr<Entry> entry) {
  ++calls_[entry->call].waiting;
  by_attempt_[KeyOf(entry->id())] = entry.get();
  Insert(std::move(entry), waiting_);
}

Entry* Batch::FindAdmitted(int slot, uint64_t admission) const {
  Entry* entry = by_slot_[slot];
  return entry != nullptr && entry->admission == admission ? entry : nullptr;
}

// A pending step may yet write to the slot and the pages. The device runs steps in order, so it has
// done so before any that gives them to another sequence.
void Batch::Vacate(Entry& entry) {
  cache_.Release(entry.cache);
  if (entry.running) by_slot_[entry.slot] = nullptr;
}

void Batch::Forget(Entry& entry) {
  Vacate(entry);
  by_attempt_.erase(KeyOf(entry.id()));
  Call& call = calls_.at(entry.call);
  --(entry.running ? call.running : call.waiting);
  if (call.running + call.waiting == 0) calls_.erase(entry.call);
  ++changes_;
}

void Batch::RemoveRunningIf(absl::FunctionRef<bool(Entry&)> condition) {
  for (std::unique_ptr<Entry>& entry : running_) {
    if (!condition(*entry)) continue;
    Forget(*entry);
    entry.reset();
  }
  std::erase(running_, nullptr);
}

bool Batch::Remove(const control::AttemptId& id) {
  const auto found = by_attempt_.find(KeyOf(id));
  if (found == by_attempt_.end()) return false;
  const Entry& entry = *found->second;
  Forget(*(entry.running ? Extract(entry, running_) : Extract(entry, waiting_)));
  return true;
}

void Batch::RemoveIf(absl::FunctionRef<bool(const Entry&)> condition) {
  RemoveRunningIf(condition);
  std::erase_if(waiting_, [&](const std::unique_ptr<Entry>& entry) {
    if (!condition(*entry)) return false;
    Forget(*entry);
    return true;
  });
}

void Batch::Admit(Entry& entry) {
  Call& call = calls_.at(entry.call);
  --call.waiting;
  ++call.running;
  entry.call_served = std::exchange(call.served, call.served + entry.owed());
  entry.running = true;
  entry.slot = static_cast<int>(std::ranges::find(by_slot_, nullptr) - by_slot_.begin());
  if (entry.slot == std::ssize(by_slot_)) by_slot_.emplace_back();
  by_slot_[entry.slot] = &entry;
  entry.admission = ++admissions_;
  entry.has_filled_slot = false;
  entry.kept_out_since.reset();
  if (!entry.cache.fetch) cache_.NoteReuse(entry.cache);
  Insert(Extract(entry, waiting_), running_);
}

void Batch::Preempt(Entry& entry) {
  Call& call = calls_.at(entry.call);
  --call.running;
  ++call.waiting;
  if (std::exchange(entry.announced_step, std::nullopt)) {
    preempted_.push_back(entry.id());
  } else {
    call.served -= entry.owed();
  }
  Vacate(entry);
  entry.running = false;
  entry.likely_cached = 0;
  entry.grant = {};
  Insert(Extract(entry, running_), waiting_);
}

void Batch::EndFetches() {
  std::vector<Entry*> failed;
  for (const std::unique_ptr<Entry>& entry : running_) {
    if (!entry->cache.fetch || entry->cache.fetch->outstanding > 0) continue;
    ++changes_;
    if (!cache_.EndFetch(entry->tokens(), entry->cache)) failed.push_back(entry.get());
  }
  for (Entry* entry : failed) Preempt(*entry);
}

std::vector<Batch::Victim> Batch::RankVictims() const {
  std::vector<Victim> victims;
  absl::flat_hash_map<uint64_t, int> seen;
  const bool takes_turns = policy_ != control::Scheduling::POLICY_FCFS;
  for (const std::unique_ptr<Entry>& entry : running_) {
    victims.push_back({entry.get(), takes_turns ? seen[entry->call]++ : 0});
  }
  std::ranges::sort(victims, std::greater(), [&](const Victim& victim) {
    return std::tuple(ClassOf(*victim.entry), victim.elders, victim.entry->id().request());
  });
  return victims;
}

bool Batch::MayDisplace(const Entry& entry) const {
  if (policy_ == control::Scheduling::POLICY_FCFS) return false;
  if (extremes_.changes != changes_) {
    extremes_ = {.changes = changes_, .worst_class = std::numeric_limits<int64_t>::min()};
    for (const std::unique_ptr<Entry>& other : running_) {
      extremes_.largest_call = std::max(extremes_.largest_call, CallOf(*other).running);
      extremes_.worst_class = std::max(extremes_.worst_class, ClassOf(*other));
    }
  }
  return extremes_.worst_class > ClassOf(entry) ||
         (extremes_.worst_class == ClassOf(entry) &&
          extremes_.largest_call > CallOf(entry).running + 1);
}

std::optional<std::vector<Entry*>> Batch::FindVictims(const Entry& entry, Lack lack,
                                                      Claim claim) const {
  if (claim == Claim::kOnLargerCalls && !MayDisplace(entry)) return std::nullopt;
  std::vector<Entry*> chosen;
  for (const auto [victim, elders] : RankVictims()) {
    const bool yields = ClassOf(*victim) != ClassOf(entry)
                            ? ClassOf(*victim) > ClassOf(entry)
                            : elders > CallOf(entry).running ||
                                  (claim == Claim::kOnNewerToo && IsSenior(entry, *victim));
    if (!yields) continue;
    chosen.push_back(victim);
    if (lack.blocks > 0) {
      lack.blocks -= cache_.BlocksHeldAlone(victim->cache) + PromisedTo(*victim, lack.growth);
    }
    // Blocks that victims share are counted for none of them, but an empty cache has room.
    if (chosen.size() == running_.size() ||
        (std::ssize(chosen) >= lack.slots && lack.blocks <= 0)) {
      return chosen;
    }
  }
  return std::nullopt;
}

int Batch::PromisedTo(const Entry& entry, int growth) const {
  return cache_.MissingBlocks(entry.cache, std::min(entry.length() + growth, entry.max_length()));
}

int Batch::PromisedBlocks(int growth) const {
  int blocks = 0;
  for (const std::unique_ptr<Entry>& entry : running_) {
    blocks += PromisedTo(*entry, growth);
  }
  return blocks;
}

}  // namespace conclave::worker
