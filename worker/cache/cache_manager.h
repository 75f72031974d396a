// The paged KV cache's books: which pages hold each sequence's tokens, and prefix caching.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_set.h>

#include "base/block_hash.h"
#include "worker/cache/cache_journal.h"
#include "worker/cache/cache_layout.h"
#include "worker/cache/lower_tiers.h"
#include "worker/cache/page_pool.h"

namespace conclave::worker {

// One sequence's hold on the cache. Only CacheManager changes what follows the first two fields.
struct CacheLease {
  int prompt_length = 0;
  BlockHash scope = {};  // see HashScope
  // For each pool, the pages of whole blocks, with kNoPage where the pool does not keep the tokens.
  std::vector<std::vector<int32_t>> pages;
  // The pools and places in `pages` that have changed. Whoever keeps a copy of them empties this.
  std::vector<std::pair<int, int>> changes;
  // How many of the sequence's tokens the pages hold.
  int computed = 0;
  // Of the sequence's leading blocks. They outlast a release, to find the pages again.
  std::vector<BlockHash> hashes;
  // The block boundaries at which fixed state is published: the last that the same prompt could
  // reuse, and the one where it parts from earlier prompts, as after a common system prompt.
  std::array<int, 2> snapshots = {};
  // While this is set, some of the pages of the computed tokens are still in a lower tier.
  std::shared_ptr<Fetch> fetch;
  // How many of the claimed tokens the device alone would not have given.
  int fetched = 0;
  int failed_fetches = 0;
};

// A sequence's step that has its pages, and is yet to be committed.
struct PendingStep {
  int least_computed = 0;  // by that commit
  int reserved = 0;
};

// Pages are addressed by absolute position, and computed tokens are given up only in Commit and
// Release. So a step that fails halfway has destroyed nothing and can be run again.
//
// A block is known by all the tokens that its rows depend on. So wherever `tokens` are passed, they
// run lookahead() past the last that is, or may be, computed.
class CacheManager {
 public:
  // `tiers` may be null, and must outlive the manager. See CacheJournal for `journals_tokens`.
  CacheManager(const CacheLayout& layout, bool prefix_caching, const LowerTiers* tiers = nullptr,
               bool journals_tokens = false);

  // Starts a lease that holds nothing on the longest cached prefix of `tokens`, in any tier. If it
  // then has a fetch, BeginFetch and EndFetch must come before Reserve.
  void ClaimPrefix(std::span<const int32_t> tokens, CacheLease& lease);
  // The lease's sequence has been admitted with its prefix on the device.
  void NoteReuse(const CacheLease& lease);
  // Whether another lease is fetching a page that this one would.
  bool WouldFetchTwice(const CacheLease& lease) const;
  // Gives the absent pages their room and asks for them, or gives none and returns false.
  bool BeginFetch(CacheLease& lease);
  // Once nothing is outstanding: publishes what has arrived. Unless all has, it returns false, and
  // the lease must be released.
  bool EndFetch(std::span<const int32_t> tokens, CacheLease& lease);
  // How many of the tokens the pools that keep everything have. `found` is the previous answer.
  int GuessPrefix(std::span<const int32_t> tokens, int found, CacheLease& lease) const;
  // Whether the other pools have what the token at this block boundary reads. If not, ClaimPrefix
  // finds less than that guess.
  bool HasWindowsAt(int position, const CacheLease& lease) const;

  // These three count in the pools that keep everything. Without any, there is always room.
  int FreeBlocks() const;
  // What a started lease lacks for `length` tokens.
  int MissingBlocks(const CacheLease& lease, int length) const;
  // What a release would add to the free blocks.
  int BlocksHeldAlone(const CacheLease& lease) const;

  // Adds pages for the first `length` tokens, or adds none and returns false. The next Commit may
  // be short of that by up to kMaxUncommittedTokens, and the pages that it needs stay in place.
  // If `pending` is committed first, the next may be short by more: by the drafts that it rejected.
  bool Reserve(int length, CacheLease& lease, PendingStep pending = {});
  // Records that all of `tokens` are computed: publishes the blocks that are now complete, and
  // gives up those that have left a window.
  void Commit(std::span<const int32_t> tokens, CacheLease& lease);
  void Release(CacheLease& lease);

  // kNoPage if the device has none.
  int32_t FindPage(const PageKey& key) const { return pools_[key.pool].pages.Find(key.hash); }
  TierWork& tier_work() { return tier_work_; }
  CacheJournal& journal() { return journal_; }
  // Starts the journal afresh with all that the device has.
  void Recount();

  bool prefix_caching() const { return prefix_caching_; }
  int block_tokens() const { return blocks_.tokens; }
  int lookahead() const { return blocks_.lookahead; }
  int pool_count() const { return static_cast<int>(pools_.size()); }
  // The held share of the fullest pool.
  float usage() const;

 private:
  struct Pool {
    PoolLayout layout;
    int page_tokens;
    bool is_fixed_state;
    PagePool pages;

    // The first page that the token at `position` reads.
    int FirstPageRead(int position) const { return layout.FirstTokenRead(position) / page_tokens; }
    // Whether the first `length` tokens write to a page.
    bool IsWritten(int page, int length) const {
      return page * page_tokens + (layout.has_whole_pages ? page_tokens - 1 : 0) < length;
    }
    // Whether a step from the lease's computed tokens up to `length` needs a page in this place.
    bool Needs(int page, int length, PendingStep pending, const CacheLease& lease) const;
    // What a page is published as. The lease must have the hash of its block.
    BlockHash KeyOf(int page, const CacheLease& lease) const;
  };

  enum class Reach : bool { kDevice, kAllTiers };

  Reach ReachOf(const CacheLease& lease) const;
  bool Has(const PageKey& key, Reach reach) const;
  // How many leading blocks the pools that keep everything have, given the `first` so many.
  int CountMatchingBlocks(std::span<const int32_t> tokens, int first, Reach reach,
                          CacheLease& lease) const;
  bool HasWindowsAt(int position, Reach reach, const CacheLease& lease) const;
  // The last block boundary up to `position` at which that holds, or 0.
  int LastResumable(int position, Reach reach, const CacheLease& lease) const;
  int32_t AllocatePage(int pool_index);
  // Of the places in the lease's table that a step up to `length` needs, how many are empty.
  int CountMissingPages(int pool_index, int length, PendingStep pending,
                        const CacheLease& lease) const;
  // A step that was abandoned may have ended elsewhere, and so kept other tokens.
  void ReleaseUnneededPages(int pool_index, int length, PendingStep pending, CacheLease& lease);
  void ReleasePage(int pool_index, int place, CacheLease& lease);
  // Publishes what the tokens from `before` on have completed.
  void Publish(int pool_index, int before, std::span<const int32_t> tokens,
               const CacheLease& lease);
  // Returns false if the device already had such a page.
  bool PublishPage(int pool_index, int place, std::span<const int32_t> tokens,
                   const CacheLease& lease);
  void DropFetch(CacheLease& lease);

  BlockShape blocks_;
  bool prefix_caching_;
  int passing_tokens_ = 0;  // at a prompt's end, which its snapshot stays clear of
  std::vector<Pool> pools_;
  std::vector<int> full_pools_;  // those that keep everything
  int leading_pool_;
  CacheJournal journal_;
  const LowerTiers* tiers_;
  TierWork tier_work_;
  absl::flat_hash_set<PageKey> arriving_;  // in the fetches that have begun
};

}  // namespace conclave::worker
