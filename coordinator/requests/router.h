// Chooses the rank for a request, by cached prefix and by load.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_set.h>

namespace conclave {

// The router guesses each rank's cache from the prompts that it has sent there. A wrong guess costs
// only time, so the workers report nothing about their pages.
class Router {
 public:
  struct Candidate {
    int rank = 0;
    int64_t cache_tokens = 0;
  };

  // A `block_tokens` of 0 routes by load alone.
  Router(int rank_count, int block_tokens) : block_tokens_(block_tokens), ranks_(rank_count) {}

  // Picks the candidate where the request should cost least, and counts it there until Finish.
  // There must be at least one candidate.
  int Assign(std::string_view cache_scope, std::span<const int32_t> tokens,
             std::span<const Candidate> candidates);
  void Finish(int rank) { --ranks_[rank].requests; }
  // The rank's cache is gone.
  void ForgetCache(int rank);

 private:
  struct Rank {
    int requests = 0;
    uint64_t last_assigned = 0;
    // Two generations stand in for an order of use: when `recent` is full, `older` is forgotten.
    absl::flat_hash_set<size_t> recent;
    absl::flat_hash_set<size_t> older;
  };

  std::vector<size_t> HashPrefixes(std::string_view cache_scope,
                                   std::span<const int32_t> tokens) const;
  int64_t Cost(const Rank& rank, std::span<const size_t> prefixes) const;

  int block_tokens_;
  std::vector<Rank> ranks_;
  uint64_t assignments_ = 0;
};

}  // namespace conclave
