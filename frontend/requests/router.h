// Chooses the rank for a request, by room, by cached prefix and by the tokens still to compute.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include "base/shared_list.h"
#include "conclave/control/control.pb.h"
#include "frontend/api/inference.h"
#include "frontend/requests/cache_directory.h"

namespace conclave::frontend {

// A rank counts as having the blocks that it has reported, and those that its jobs are about to
// compute.
class Router {
 public:
  struct Options {
    int block_tokens = 0;
    // Whether a rank preempts for a call that has fewer slots, and for a better priority.
    bool calls_displace = false;
    bool priority_displaces = false;

    static Options For(const control::EngineSettings& settings);
  };
  struct Candidate {
    int rank = 0;
    int64_t cache_tokens = 0;
    int slots = 0;
    int step_tokens = 0;
  };
  struct Job {
    RequestId id = 0;
    uint64_t call = 0;
    int64_t priority = 0;
    int length = 0;
    SharedList<BlockId> prefixes;  // of its prompt. Without any, it goes by load alone
    int output_left = 0;           // at most
  };

  enum class Wait : bool { kForRoom, kForRoomOrPrefill };

  Router(int rank_count, Options options)
      : options_(options), ranks_(rank_count), caches_(rank_count) {}

  // Picks the candidate, of which there must be one, and counts the job there until Finish. It
  // waits there until OnInStep.
  int Assign(const Job& job, std::span<const Candidate> candidates);
  void Finish(RequestId id);
  // The rank has finished a step. The news of the jobs that were in it follows.
  void OnStep(int rank) { ++ranks_[rank].steps; }
  // The job was in that step, or is in the next.
  void OnInStep(RequestId id);
  // The same, and the rank has computed so many of the job's `length` tokens.
  void OnProgress(RequestId id, int computed, int length);
  void OnPreempted(RequestId id);
  void OnFreeCache(int rank, int64_t tokens) { ranks_[rank].free_tokens = tokens; }
  // The rank's cache is gone.
  void ForgetCache(int rank);
  CacheDirectory& caches() { return caches_; }

  // Jobs that wait on a candidate and might start sooner on another, by priority and age.
  std::vector<RequestId> FindWaiting(std::span<const Candidate> candidates, Wait wait) const;
  // Those of the candidates on which a waiting job would start sooner than where it is.
  std::vector<Candidate> FindBetter(RequestId id, std::span<const Candidate> candidates) const;

  int jobs_on(int rank) const { return ranks_[rank].requests(); }
  bool has_waiting() const;
  // Whether the rank's steps go on without the job, which waits for its turn or for room.
  bool IsPassedOver(RequestId id) const;
  // Whether it is not, and has a slot or could have taken one.
  bool MayBeInStep(RequestId id, int slots) const;

 private:
  struct Booking {
    int rank = 0;
    uint64_t call = 0;
    int64_t priority = 0;
    bool running = false;
    int length = 0;
    int prefill = 0;      // the known tokens that it has yet to compute
    int64_t decode = 0;   // what its output is likely to cost, in such tokens
    int64_t seen_at = 0;  // its rank's steps when it came, or was last in one
    SharedList<BlockId> prefixes;
  };
  struct Rank {
    int64_t steps = 0;
    // These are sums over its bookings.
    int running = 0;
    absl::btree_map<RequestId, int> waiting;  // with their lengths
    int64_t waiting_tokens = 0;
    int64_t prefill = 0;
    int64_t decode = 0;
    absl::flat_hash_map<uint64_t, int> by_call;
    absl::flat_hash_map<uint64_t, int> running_by_call;
    absl::btree_map<int64_t, int> by_priority;
    absl::flat_hash_map<BlockId, int> booked;  // their prefixes
    absl::flat_hash_map<BlockId, int> held;    // the prefixes of those that run
    std::optional<int64_t> free_tokens;        // empty until it has reported

    uint64_t last_assigned = 0;

    int requests() const { return running + static_cast<int>(waiting.size()); }
  };
  enum class Welcome : uint8_t { kHasRoom, kSharesRoom, kMakesRoom, kIsFull };

  // Adds the booking to its rank's sums, or with a `sign` of -1 takes it out.
  void Count(RequestId id, const Booking& booking, int sign);
  void SetRunning(RequestId id, Booking& booking, bool running);
  // The tokens that the rank would compute, and the few that would take as long as its fetches.
  int Uncached(int rank, const Booking& booking) const;
  int64_t FreeTokens(const Candidate& candidate) const;
  // What is left of those once the waiting jobs have begun. It may be negative.
  int64_t UnclaimedTokens(const Candidate& candidate) const;
  // The same, but none if one more job would find no slot.
  int64_t Room(const Candidate& candidate) const;
  // Whether the free cache holds what the booking does not share with jobs that run there. Not
  // every job can use a prefix, so Room is the safer test.
  bool FitsBySharing(const Booking& booking, const Candidate& candidate) const;
  Welcome WelcomeFor(const Booking& booking, const Candidate& candidate) const;
  // Whether it would be done sooner on the candidate than behind the `ahead` tokens at home.
  bool PrefillsSooner(const Booking& booking, int64_t ahead, const Candidate& candidate) const;

  Options options_;
  std::vector<Rank> ranks_;
  CacheDirectory caches_;
  absl::flat_hash_map<RequestId, Booking> bookings_;
  uint64_t assignments_ = 0;
};

}  // namespace conclave::frontend
