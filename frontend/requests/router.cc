#include "frontend/requests/router.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace conclave::frontend {
namespace {

// max_tokens is often the whole context, so an output is taken to be no longer than this.
constexpr int kLikelyOutputTokens = 128;
// A decoded token reads its whole context, and so many tokens of that cost one more of prefill.
constexpr int kContextPerToken = 1024;
// Computing a token takes about as long as fetching so many from a lower tier.
constexpr int kFetchedPerToken = 16;
// One step may have been under way when a job reached its rank.
constexpr int kStepsThatPassOver = 2;
// Of a rank's jobs that fit nowhere by their length, so many are tried by what they share.
constexpr int kMostTriesBySharing = 32;

int64_t DecodeCost(const Router::Job& job) {
  return std::clamp(job.output_left, 1, kLikelyOutputTokens) *
         (int64_t{kContextPerToken} + job.length) / kContextPerToken;
}

template <typename Counts, typename Key>
void AddTo(Counts& counts, Key key, int change) {
  const auto count = counts[key] += change;
  if (count == 0) counts.erase(key);
}

}  // namespace

Router::Options Router::Options::For(const control::EngineSettings& settings) {
  const control::Scheduling::Policy policy = settings.scheduling().policy();
  return {.block_tokens = settings.block_size(),
          .calls_displace = policy != control::Scheduling::POLICY_FCFS,
          .priority_displaces = policy == control::Scheduling::POLICY_PRIORITY};
}

int Router::Assign(const Job& job, std::span<const Candidate> candidates) {
  Booking& booking = bookings_[job.id] = {.call = job.call,
                                          .priority = job.priority,
                                          .length = job.length,
                                          .decode = DecodeCost(job),
                                          .prefixes = job.prefixes};
  std::vector<int> uncached(ranks_.size());
  int least_uncached = std::numeric_limits<int>::max();
  for (const Candidate& candidate : candidates) {
    uncached[candidate.rank] = Uncached(candidate.rank, booking);
    least_uncached = std::min(least_uncached, uncached[candidate.rank]);
  }
  const Candidate chosen = std::ranges::min(candidates, {}, [&](const Candidate& candidate) {
    const Rank& rank = ranks_[candidate.rank];
    // Tokens that another rank has cached count once for each request that they would hold up. So
    // a prefix spreads to idle ranks soon, and among busy ones it stays.
    const int64_t needless = uncached[candidate.rank] - least_uncached;
    return std::tuple(WelcomeFor(booking, candidate),
                      rank.prefill + rank.decode + needless * (1 + rank.running),
                      rank.last_assigned);
  });

  Rank& rank = ranks_[chosen.rank];
  booking.rank = chosen.rank;
  booking.prefill = uncached[chosen.rank];
  booking.seen_at = rank.steps;
  Count(job.id, booking, 1);
  rank.last_assigned = ++assignments_;
  for (const BlockId prefix : booking.prefixes) AddTo(rank.booked, prefix, 1);
  return chosen.rank;
}

void Router::Count(RequestId id, const Booking& booking, int sign) {
  Rank& rank = ranks_[booking.rank];
  rank.prefill += int64_t{sign} * booking.prefill;
  rank.decode += sign * booking.decode;
  AddTo(rank.by_call, booking.call, sign);
  AddTo(rank.by_priority, booking.priority, sign);
  if (booking.running) {
    rank.running += sign;
    AddTo(rank.running_by_call, booking.call, sign);
    for (const BlockId prefix : booking.prefixes) AddTo(rank.held, prefix, sign);
  } else {
    rank.waiting_tokens += int64_t{sign} * booking.length;
    AddTo(rank.waiting, id, sign * booking.length);
  }
}

void Router::Finish(RequestId id) {
  const Booking booking = std::move(bookings_.extract(id).mapped());
  Count(id, booking, -1);
  for (const BlockId prefix : booking.prefixes) AddTo(ranks_[booking.rank].booked, prefix, -1);
}

void Router::SetRunning(RequestId id, Booking& booking, bool running) {
  if (booking.running == running) return;
  Count(id, booking, -1);
  booking.running = running;
  Count(id, booking, 1);
}

void Router::OnInStep(RequestId id) {
  Booking& booking = bookings_.at(id);
  booking.seen_at = ranks_[booking.rank].steps;
  SetRunning(id, booking, true);
}

void Router::OnProgress(RequestId id, int computed, int length) {
  OnInStep(id);
  Booking& booking = bookings_.at(id);
  booking.length = length;
  // Decoding leaves one token to compute.
  const int prefill = std::max(0, length - computed - 1);
  ranks_[booking.rank].prefill += prefill - std::exchange(booking.prefill, prefill);
}

void Router::OnPreempted(RequestId id) { SetRunning(id, bookings_.at(id), false); }

void Router::ForgetCache(int rank) {
  caches_.Forget(rank);
  ranks_[rank].free_tokens.reset();
}

int64_t Router::FreeTokens(const Candidate& candidate) const {
  return ranks_[candidate.rank].free_tokens.value_or(candidate.cache_tokens);
}

int64_t Router::UnclaimedTokens(const Candidate& candidate) const {
  const Rank& rank = ranks_[candidate.rank];
  const int64_t free = FreeTokens(candidate);
  if (rank.waiting_tokens <= free) return free - rank.waiting_tokens;
  // A prompt that does not fit lets smaller ones pass.
  int64_t unclaimed = free;
  for (const auto& [id, length] : rank.waiting) {
    if (length <= free) unclaimed -= length;
  }
  return unclaimed;
}

int64_t Router::Room(const Candidate& candidate) const {
  return ranks_[candidate.rank].requests() < candidate.slots ? UnclaimedTokens(candidate) : 0;
}

bool Router::FitsBySharing(const Booking& booking, const Candidate& candidate) const {
  const auto first_unshared = std::ranges::partition_point(booking.prefixes, [&](BlockId prefix) {
    return ranks_[candidate.rank].held.contains(prefix);
  });
  const int64_t shared = (first_unshared - booking.prefixes.begin()) * options_.block_tokens;
  return shared > 0 && booking.length - shared < FreeTokens(candidate);
}

Router::Welcome Router::WelcomeFor(const Booking& booking, const Candidate& candidate) const {
  const Rank& rank = ranks_[candidate.rank];
  if (Room(candidate) > booking.length || rank.requests() == 0) return Welcome::kHasRoom;
  if (rank.requests() < candidate.slots && FitsBySharing(booking, candidate)) {
    return Welcome::kSharesRoom;
  }
  if (options_.priority_displaces && rank.by_priority.rbegin()->first > booking.priority) {
    return Welcome::kMakesRoom;
  }
  // With more requests than calls, some call has a choice to spare. A queued choice counts only
  // while it may yet get a slot.
  const bool has_spare_choice = rank.running < candidate.slots
                                    ? rank.requests() > std::ssize(rank.by_call)
                                    : rank.running > std::ssize(rank.running_by_call);
  const bool displaces =
      options_.calls_displace && !rank.by_call.contains(booking.call) && has_spare_choice;
  return displaces ? Welcome::kMakesRoom : Welcome::kIsFull;
}

bool Router::has_waiting() const {
  return std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.waiting.empty(); });
}

std::vector<RequestId> Router::FindWaiting(std::span<const Candidate> candidates, Wait wait) const {
  int64_t most_room = 0;
  int free_slots = 0;
  for (const Candidate& candidate : candidates) {
    const int64_t room = Room(candidate);
    most_room = std::max(most_room, room);
    if (room > 0) free_slots += candidate.slots - ranks_[candidate.rank].requests();
  }

  std::vector<RequestId> waiting;
  for (const Candidate& candidate : candidates) {
    const Rank& rank = ranks_[candidate.rank];
    const bool is_full =
        rank.requests() > candidate.slots || rank.waiting_tokens > FreeTokens(candidate);
    int wanted = is_full || wait == Wait::kForRoomOrPrefill ? free_slots : 0;
    int tries = is_full && wait == Wait::kForRoomOrPrefill ? kMostTriesBySharing : 0;
    for (const auto& [id, length] : rank.waiting) {
      if (wanted == 0 && tries == 0) break;
      int& left = length < most_room && wanted > 0 ? wanted : tries;
      if (left == 0) continue;
      waiting.push_back(id);
      --left;
    }
  }
  std::ranges::sort(waiting, {},
                    [&](RequestId id) { return std::pair(bookings_.at(id).priority, id); });
  return waiting;
}

std::vector<Router::Candidate> Router::FindBetter(RequestId id,
                                                  std::span<const Candidate> candidates) const {
  const Booking& booking = bookings_.at(id);
  const Candidate& home = *std::ranges::find(candidates, booking.rank, &Candidate::rank);
  const bool lacks_slot = ranks_[home.rank].requests() > home.slots;
  const bool lacks_room =
      lacks_slot || booking.length > FreeTokens(home) || UnclaimedTokens(home) < 0;
  // With room, it waits only for its turn at prefill, which a short prompt gets at once.
  const int64_t ahead = ranks_[home.rank].prefill - booking.prefill;
  if (!lacks_room && std::min<int64_t>(ahead, booking.prefill) <= home.step_tokens) return {};
  // It does not trade one rank on which it must share for another, or it would move to and fro.
  const bool may_share =
      lacks_slot || (booking.length > FreeTokens(home) && !FitsBySharing(booking, home));

  std::vector<Candidate> better;
  for (const Candidate& candidate : candidates) {
    if (candidate.rank == home.rank || ranks_[candidate.rank].requests() >= candidate.slots)
      continue;
    const bool has_room =
        FreeTokens(candidate) > booking.length && Room(candidate) > booking.length;
    if ((has_room && (lacks_room || PrefillsSooner(booking, ahead, candidate))) ||
        (may_share && FitsBySharing(booking, candidate))) {
      better.push_back(candidate);
    }
  }
  return better;
}

bool Router::PrefillsSooner(const Booking& booking, int64_t ahead,
                            const Candidate& candidate) const {
  return ranks_[candidate.rank].prefill <= candidate.step_tokens &&
         Uncached(candidate.rank, booking) < ahead + booking.prefill;
}

bool Router::IsPassedOver(RequestId id) const {
  const Booking& booking = bookings_.at(id);
  return ranks_[booking.rank].steps - booking.seen_at >= kStepsThatPassOver;
}

bool Router::MayBeInStep(RequestId id, int slots) const {
  const Booking& booking = bookings_.at(id);
  return !IsPassedOver(id) && (booking.running || ranks_[booking.rank].running < slots);
}

int Router::Uncached(int rank, const Booking& booking) const {
  int cached = 0;
  int fetched = 0;
  for (const BlockId prefix : booking.prefixes) {
    if (!caches_.IsOnDevice(rank, prefix) && !ranks_[rank].booked.contains(prefix)) {
      if (!caches_.IsInTiers(rank, prefix)) break;
      fetched += options_.block_tokens;
    }
    cached += options_.block_tokens;
  }
  return booking.length - cached + fetched / kFetchedPerToken;
}

}  // namespace conclave::frontend
