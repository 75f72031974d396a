#include "coordinator/requests/router.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include <absl/hash/hash.h>
#include <absl/types/span.h>

namespace conclave {
namespace {

// max_tokens is often the whole context, so an output is taken to be no longer than this.
constexpr int kLikelyOutputTokens = 128;
// A decoded token reads its whole context, and so many tokens of that cost one more of prefill.
constexpr int kContextPerToken = 1024;

int64_t DecodeCost(const Router::Job& job) {
  return std::clamp(job.output_left, 1, kLikelyOutputTokens) *
         (kContextPerToken + std::ssize(job.tokens)) / kContextPerToken;
}

template <typename Counts, typename Key>
void AddTo(Counts& counts, Key key, int change) {
  if ((counts[key] += change) == 0) counts.erase(key);
}

}  // namespace

Router::Options Router::Options::For(const control::EngineSettings& settings) {
  const control::Scheduling::Policy policy = settings.scheduling().policy();
  return {.block_tokens = settings.prefix_caching() ? settings.block_size() : 0,
          .calls_displace = policy != control::Scheduling::POLICY_FCFS,
          .priority_displaces = policy == control::Scheduling::POLICY_PRIORITY};
}

int Router::Assign(const Job& job, std::span<const Candidate> candidates) {
  const std::vector<size_t> prefixes = HashPrefixes(job);
  std::vector<int> uncached(ranks_.size());
  int least_uncached = std::numeric_limits<int>::max();
  for (const Candidate& candidate : candidates) {
    uncached[candidate.rank] = Uncached(ranks_[candidate.rank], job, prefixes);
    least_uncached = std::min(least_uncached, uncached[candidate.rank]);
  }
  const Candidate chosen = std::ranges::min(candidates, {}, [&](const Candidate& candidate) {
    const Rank& rank = ranks_[candidate.rank];
    // Tokens that another rank has cached count once for each request that they would hold up. So
    // a prefix spreads to idle ranks soon, and among busy ones it stays.
    const int64_t needless = uncached[candidate.rank] - least_uncached;
    return std::tuple(WelcomeFor(job, candidate),
                      rank.prefill + rank.decode + needless * (1 + rank.running),
                      rank.last_assigned);
  });

  Count(job.id,
        bookings_[job.id] = {.rank = chosen.rank,
                             .call = job.call,
                             .priority = job.priority,
                             .length = static_cast<int>(job.tokens.size()),
                             .prefill = uncached[chosen.rank],
                             .decode = DecodeCost(job)},
        1);
  Rank& rank = ranks_[chosen.rank];
  rank.last_assigned = ++assignments_;
  if (std::ssize(rank.recent) * options_.block_tokens >= chosen.cache_tokens / 2) {
    rank.older = std::exchange(rank.recent, {});
  }
  rank.recent.insert(prefixes.begin(), prefixes.end());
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
  } else {
    rank.waiting_tokens += int64_t{sign} * booking.length;
    AddTo(rank.waiting, id, sign * booking.length);
  }
}

void Router::Finish(RequestId id) { Count(id, bookings_.extract(id).mapped(), -1); }

void Router::OnProgress(RequestId id, int computed, int length) {
  Booking& booking = bookings_.at(id);
  // Decoding leaves one token to compute, and nearly all reports change nothing else.
  const int prefill = std::max(0, length - computed - 1);
  if (booking.running && booking.prefill == prefill) {
    booking.length = length;
    return;
  }
  Count(id, booking, -1);
  booking.running = true;
  booking.length = length;
  booking.prefill = prefill;
  Count(id, booking, 1);
}

void Router::OnPreempted(RequestId id) {
  Booking& booking = bookings_.at(id);
  Count(id, booking, -1);
  booking.running = false;
  Count(id, booking, 1);
}

void Router::ForgetCache(int rank) {
  ranks_[rank].recent.clear();
  ranks_[rank].older.clear();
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

Router::Welcome Router::WelcomeFor(const Job& job, const Candidate& candidate) const {
  if (Room(candidate) > std::ssize(job.tokens)) return Welcome::kHasRoom;
  const Rank& rank = ranks_[candidate.rank];
  if (rank.requests() == 0) return Welcome::kHasRoom;
  if (options_.priority_displaces && rank.by_priority.rbegin()->first > job.priority) {
    return Welcome::kMakesRoom;
  }
  // With more requests than calls, some call has a choice to spare.
  const bool displaces = options_.calls_displace && !rank.by_call.contains(job.call) &&
                         rank.requests() > std::ssize(rank.by_call);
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
    for (auto job = rank.waiting.begin(); job != rank.waiting.end() && wanted > 0; ++job) {
      if (job->second >= most_room) continue;
      waiting.push_back(job->first);
      --wanted;
    }
  }
  std::ranges::sort(waiting, {},
                    [&](RequestId id) { return std::pair(bookings_.at(id).priority, id); });
  return waiting;
}

std::vector<Router::Candidate> Router::FindBetter(const Job& job,
                                                  std::span<const Candidate> candidates) const {
  const Booking& booking = bookings_.at(job.id);
  const Candidate& home = *std::ranges::find(candidates, booking.rank, &Candidate::rank);
  const bool lacks_room = ranks_[home.rank].requests() > home.slots ||
                          booking.length > FreeTokens(home) || UnclaimedTokens(home) < 0;
  // With room, it waits only for its turn at prefill, which a short prompt gets at once.
  const int64_t ahead = ranks_[home.rank].prefill - booking.prefill;
  if (!lacks_room && std::min<int64_t>(ahead, booking.prefill) <= home.step_tokens) return {};

  std::vector<size_t> prefixes;
  std::vector<Candidate> better;
  for (const Candidate& candidate : candidates) {
    const Rank& rank = ranks_[candidate.rank];
    if (candidate.rank == booking.rank || Room(candidate) <= std::ssize(job.tokens)) continue;
    if (!lacks_room) {
      if (rank.prefill > candidate.step_tokens) continue;
      if (prefixes.empty()) prefixes = HashPrefixes(job);
      if (Uncached(rank, job, prefixes) >= ahead + booking.prefill) continue;
    }
    better.push_back(candidate);
  }
  return better;
}

bool Router::MayBeInStep(RequestId id, int slots) const {
  const Booking& booking = bookings_.at(id);
  const Rank& rank = ranks_[booking.rank];
  return booking.running ||
         (rank.running < slots && booking.prefill <= rank.free_tokens.value_or(booking.prefill));
}

std::vector<size_t> Router::HashPrefixes(const Job& job) const {
  std::vector<size_t> prefixes;
  const int block = options_.block_tokens;
  if (block == 0) return prefixes;
  size_t hash = absl::HashOf(job.cache_scope);
  for (auto tokens = job.tokens; std::ssize(tokens) >= block; tokens = tokens.subspan(block)) {
    hash = absl::HashOf(hash, absl::MakeConstSpan(tokens.data(), block));
    prefixes.push_back(hash);
  }
  return prefixes;
}

int Router::Uncached(const Rank& rank, const Job& job, std::span<const size_t> prefixes) const {
  const auto first_missing = std::ranges::find_if(prefixes, [&](size_t prefix) {
    return !rank.recent.contains(prefix) && !rank.older.contains(prefix);
  });
  return static_cast<int>(std::ssize(job.tokens) -
                          (first_missing - prefixes.begin()) * options_.block_tokens);
}

}  // namespace conclave
