#include "coordinator/requests/router.h"

#include <algorithm>
#include <utility>

#include <absl/hash/hash.h>
#include <absl/types/span.h>

namespace conclave {
namespace {

// How many cached tokens it takes to make up for one more request on a rank. A popular prefix thus
// spreads to other ranks once its own is busy.
constexpr int64_t kTokensPerRequest = 128;

}  // namespace

int Router::Assign(std::string_view cache_scope, std::span<const int32_t> tokens,
                   std::span<const Candidate> candidates) {
  const std::vector<size_t> prefixes = HashPrefixes(cache_scope, tokens);
  const Candidate chosen = std::ranges::min(candidates, {}, [&](const Candidate& candidate) {
    const Rank& rank = ranks_[candidate.rank];
    return std::pair(Cost(rank, prefixes), rank.last_assigned);
  });

  Rank& rank = ranks_[chosen.rank];
  ++rank.requests;
  rank.last_assigned = ++assignments_;
  if (std::ssize(rank.recent) * block_tokens_ >= chosen.cache_tokens / 2) {
    rank.older = std::exchange(rank.recent, {});
  }
  rank.recent.insert(prefixes.begin(), prefixes.end());
  return chosen.rank;
}

void Router::ForgetCache(int rank) {
  ranks_[rank].recent.clear();
  ranks_[rank].older.clear();
}

std::vector<size_t> Router::HashPrefixes(std::string_view cache_scope,
                                         std::span<const int32_t> tokens) const {
  std::vector<size_t> prefixes;
  if (block_tokens_ == 0) return prefixes;
  size_t hash = absl::HashOf(cache_scope);
  for (; std::ssize(tokens) >= block_tokens_; tokens = tokens.subspan(block_tokens_)) {
    hash = absl::HashOf(hash, absl::MakeConstSpan(tokens.data(), block_tokens_));
    prefixes.push_back(hash);
  }
  return prefixes;
}

int64_t Router::Cost(const Rank& rank, std::span<const size_t> prefixes) const {
  const auto first_missing = std::ranges::find_if(prefixes, [&](size_t prefix) {
    return !rank.recent.contains(prefix) && !rank.older.contains(prefix);
  });
  return rank.requests * kTokensPerRequest - (first_missing - prefixes.begin()) * block_tokens_;
}

}  // namespace conclave
