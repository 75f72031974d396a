// The cache of a model that compresses. A cell of a page holds a hash of all tokens up to its own,
// so a step can tell whether what it reads is right.

#include <algorithm>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "worker/cache/cache_manager.h"

namespace conclave::worker {
namespace {

constexpr int kBlock = 16;

CacheLayout CompressedLayout(int64_t tokens, int max_sequences, int max_step_tokens) {
  CacheLayout layout = {.block_tokens = kBlock,
                        .pools = {{.window = 11},
                                  {},
                                  {.window = 4, .run = 2, .pages_per_block = 4},
                                  {.window = 16, .run = 16, .pages_per_block = 4}}};
  layout.Resize(tokens, max_sequences, max_step_tokens);
  return layout;
}

std::vector<int32_t> Text(int length, int32_t first = 0) {
  std::vector<int32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

class StatefulRank {
 public:
  explicit StatefulRank(const CacheLayout& layout) : layout_(layout), cache_(layout, true) {
    for (const PoolLayout& pool : layout.pools) {
      cells_.emplace_back(pool.pages * layout.PageTokens(pool));
    }
  }

  CacheManager& cache() { return cache_; }

  CacheLease Start(const std::vector<int32_t>& prompt) {
    CacheLease lease = {.prompt_length = static_cast<int>(prompt.size())};
    cache_.ClaimPrefix(std::span(prompt).first(prompt.size() - 1), lease);
    return lease;
  }

  // Computes the tokens that the lease lacks, and commits nothing.
  void Step(std::span<const int32_t> tokens, CacheLease& lease) {
    ASSERT_TRUE(cache_.Reserve(static_cast<int>(tokens.size()), lease));
    std::vector<uint64_t> hashes;
    uint64_t hash = 0;
    for (const int32_t token : tokens) hashes.push_back(hash = hash * 1000003 + token + 1);
    for (int pool = 0; pool < cache_.pool_count(); ++pool) {
      for (int at = FirstRead(layout_.pools[pool], lease.computed); at < std::ssize(tokens); ++at) {
        uint64_t* cell = Cell(pool, at, lease);
        ASSERT_TRUE(cell != nullptr || (at >= lease.computed && layout_.pools[pool].run > 0));
        if (at < lease.computed) {
          ASSERT_EQ(*cell, hashes[at]) << "pool " << pool << ", position " << at;
        } else if (cell != nullptr) {
          *cell = hashes[at];
        }
      }
    }
  }

  // Returns how many tokens were cached.
  int Prefill(const std::vector<int32_t>& prompt) {
    CacheLease lease = Start(prompt);
    const int cached = lease.computed;
    Step(prompt, lease);
    cache_.Commit(prompt, lease);
    cache_.Release(lease);
    return cached;
  }

 private:
  // A compressor reads the open run, and with overlap the one before it.
  static int FirstRead(const PoolLayout& pool, int position) {
    if (pool.window == 0) return 0;
    if (pool.run == 0) return std::max(0, position - pool.window + 1);
    return std::max(0, position - position % pool.run - (pool.window > pool.run ? pool.run : 0));
  }

  uint64_t* Cell(int pool, int position, const CacheLease& lease) {
    const int page_tokens = layout_.PageTokens(layout_.pools[pool]);
    const int page = lease.pages[pool].at(position / page_tokens);
    return page == kNoPage ? nullptr
                           : &cells_[pool].at(page * page_tokens + position % page_tokens);
  }

  CacheLayout layout_;
  CacheManager cache_;
  std::vector<std::vector<uint64_t>> cells_;
};

TEST(FixedStateTest, ALongStepGetsPagesOnlyForWhatWillBeRead) {
  StatefulRank rank(CompressedLayout(2048, 1, 2048));
  CacheLease lease = rank.Start(Text(1023));
  rank.Step(Text(1023), lease);
  std::vector<int> first_tokens;
  for (int page = 0; page < std::ssize(lease.pages[2]); ++page) {
    if (lease.pages[2][page] != kNoPage) first_tokens.push_back(4 * page);
  }
  EXPECT_EQ(first_tokens, (std::vector{1004, 1012, 1016, 1020}));
}

TEST(FixedStateTest, HitsAtTheLastBoundaryAndWherePromptsPart) {
  StatefulRank rank(CompressedLayout(2048, 4, 128));
  const auto after_common_start = [](int32_t first) {
    std::vector<int32_t> prompt = Text(96, first);
    std::iota(prompt.begin(), prompt.begin() + 40, 0);
    return prompt;
  };
  EXPECT_EQ(rank.Prefill(after_common_start(100)), 0);
  EXPECT_EQ(rank.Prefill(after_common_start(100)), 80);
  EXPECT_EQ(rank.Prefill(after_common_start(200)), 0);
  EXPECT_EQ(rank.Prefill(after_common_start(300)), 32);
}

TEST(FixedStateTest, SnapshotsAreEvicted) {
  StatefulRank rank(CompressedLayout(4096, 1, 64));
  for (int32_t first = 0; first < 30; ++first) EXPECT_EQ(rank.Prefill(Text(50, first)), 0);
  EXPECT_EQ(rank.Prefill(Text(50, 29)), 48);
  EXPECT_EQ(rank.Prefill(Text(50, 0)), 0);
  EXPECT_EQ(rank.cache().usage(), 0);
}

// The pools are as small as they get, and must still never refuse a sequence that is alone.
TEST(FixedStateTest, SurvivesRejectedDraftsAndAbandonedSteps) {
  constexpr int kStepTokens = 70;
  std::mt19937 random(5);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  StatefulRank rank(CompressedLayout(512, 1, kStepTokens));
  int hits = 0;
  for (int request = 0; request < 300 && !HasFailure(); ++request) {
    std::vector<int32_t> tokens = Text(1 + below(150));
    std::fill(tokens.begin() + std::min<int>(below(5) * 37, std::ssize(tokens)), tokens.end(), -1);
    CacheLease lease = rank.Start(tokens);
    hits += lease.computed > 0 ? 1 : 0;
    tokens.resize(tokens.size() + below(40), below(2));
    while (lease.computed < std::ssize(tokens) && !HasFailure()) {
      const int end = std::min<int>(lease.computed + 1 + below(kStepTokens), std::ssize(tokens));
      std::vector<int32_t> with_drafts(tokens.begin(), tokens.begin() + end);
      with_drafts.resize(end + below(kMaxUncommittedTokens + 1), 1000 + request);
      rank.Step(with_drafts, lease);
      // Planning ahead must leave the running step's pages where they are.
      if (with_drafts.size() == static_cast<size_t>(end)) rank.cache().Reserve(end + 1, lease);
      if (below(3) > 0) rank.cache().Commit(std::span(tokens).first(end), lease);
    }
    rank.cache().Release(lease);
  }
  EXPECT_GT(hits, 20);
  EXPECT_EQ(rank.cache().usage(), 0);
}

}  // namespace
}  // namespace conclave::worker
