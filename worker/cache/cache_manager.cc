#include "worker/cache/cache_manager.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::worker {

namespace {

// The templates of models with linear attention end a prompt in a few tokens, such as "<think>\n",
// which the chat's next turn leaves out.
constexpr int kReplyOpeningTokens = 8;

}  // namespace

CacheManager::CacheManager(const CacheLayout& layout, bool prefix_caching)
    : block_tokens_(layout.block_tokens),
      lookahead_(layout.lookahead),
      prefix_caching_(prefix_caching) {
  for (const PoolLayout& pool : layout.pools) {
    if (pool.has_whole_pages) passing_tokens_ = kReplyOpeningTokens;
    if (pool.window == 0) full_pools_.push_back(pool_count());
    pools_.push_back(
        {pool, layout.PageTokens(pool), layout.IsFixedState(pool), PagePool(pool.pages)});
  }
}

void CacheManager::ClaimPrefix(std::span<const int32_t> tokens, CacheLease& lease) {
  lease.computed = 0;
  if (prefix_caching_) {
    lease.computed = CountMatchingBlocks(tokens, 0, lease) * block_tokens_;
    const int lasting = std::max(lease.prompt_length - 1 - passing_tokens_, 0);
    lease.snapshots = {lasting / block_tokens_ * block_tokens_, lease.computed};
  }
  // A window needs only the last few blocks, so a longer prefix may be usable where a shorter is
  // not.
  while (lease.computed > 0 && !HasWindowsAt(lease.computed, lease))
    lease.computed -= block_tokens_;

  lease.pages.resize(pools_.size());
  for (int index = 0; index < pool_count(); ++index) {
    Pool& pool = pools_[index];
    std::vector<int32_t>& pages = lease.pages[index];
    pages.assign(lease.computed / pool.page_tokens, kNoPage);
    for (int page = pool.FirstPageRead(lease.computed); page < std::ssize(pages); ++page) {
      pages[page] = pool.pages.Find(pool.KeyOf(page, lease));
      pool.pages.Hold(pages[page]);
    }
  }
}

int CacheManager::GuessPrefix(std::span<const int32_t> tokens, int found, CacheLease& lease) const {
  if (!prefix_caching_ || full_pools_.empty()) return 0;
  // A prefix is evicted from its end, so its last block vouches for the others.
  const int last = std::max(0, found / block_tokens_ - 1);
  const int blocks = CountMatchingBlocks(tokens, last, lease);
  return (blocks > last ? blocks : CountMatchingBlocks(tokens, 0, lease)) * block_tokens_;
}

int CacheManager::FreeBlocks() const {
  int blocks = std::numeric_limits<int>::max();
  for (const int index : full_pools_) blocks = std::min(blocks, pools_[index].pages.available());
  return blocks;
}

int CacheManager::MissingBlocks(const CacheLease& lease, int length) const {
  if (full_pools_.empty()) return 0;
  const auto held = static_cast<int>(lease.pages.front().size());
  return std::max(0, DivideRoundingUp(length, block_tokens_) - held);
}

int CacheManager::BlocksHeldAlone(const CacheLease& lease) const {
  if (full_pools_.empty()) return 0;
  const PagePool& pool = pools_[full_pools_.front()].pages;
  return static_cast<int>(std::ranges::count_if(
      lease.pages[full_pools_.front()],
      [&](int32_t page) { return page != kNoPage && pool.holders(page) == 1; }));
}

bool CacheManager::Reserve(int length, CacheLease& lease, PendingStep pending) {
  bool is_complete = true;
  for (int index = 0; index < pool_count(); ++index) {
    if (pools_[index].layout.run > 0) ReleaseUnneededPages(index, length, pending, lease);
    const int missing = CountMissingPages(index, length, pending, lease);
    if (pools_[index].pages.available() < missing) return false;
    is_complete &= missing == 0;
  }
  if (is_complete) return true;

  const size_t blocks =
      std::max<size_t>(DivideRoundingUp(length, block_tokens_), lease.pages.front().size());
  for (int index = 0; index < pool_count(); ++index) {
    Pool& pool = pools_[index];
    std::vector<int32_t>& pages = lease.pages[index];
    const auto old_size = static_cast<int>(pages.size());
    pages.resize(blocks * pool.layout.pages_per_block, kNoPage);
    for (int page = old_size; page < std::ssize(pages); ++page)
      lease.changes.emplace_back(index, page);
    for (int page = lease.computed / pool.page_tokens; page * pool.page_tokens < length; ++page) {
      if (pages[page] == kNoPage && pool.Needs(page, length, pending, lease)) {
        pages[page] = pool.pages.Allocate();
        if (page < old_size) lease.changes.emplace_back(index, page);
      }
    }
  }
  return true;
}

void CacheManager::Commit(std::span<const int32_t> tokens, CacheLease& lease) {
  const int before = std::exchange(lease.computed, static_cast<int>(tokens.size()) - lookahead_);
  if (prefix_caching_) HashBlocks(lease.computed / block_tokens_, tokens, lease);
  for (int index = 0; index < pool_count(); ++index) {
    if (prefix_caching_) Publish(index, before, lease);
    const Pool& pool = pools_[index];
    const std::span<int32_t> pages = lease.pages[index];
    const int first_kept = pool.FirstPageRead(lease.computed);
    CONCLAVE_CHECK(!pool.IsWritten(first_kept, lease.computed) || pages[first_kept] != kNoPage);
    for (int page = pool.FirstPageRead(before); page < first_kept; ++page) {
      ReleasePage(index, page, lease);
    }
  }
}

void CacheManager::Release(CacheLease& lease) {
  for (int index = 0; index < std::ssize(lease.pages); ++index) {
    // The last blocks go first, so that they are evicted before the prefix that they depend on.
    for (auto page = lease.pages[index].rbegin(); page != lease.pages[index].rend(); ++page) {
      if (*page != kNoPage) pools_[index].pages.Release(*page);
    }
    lease.pages[index].clear();
  }
  lease.changes.clear();
  lease.computed = 0;
}

float CacheManager::usage() const {
  float fullest = 0;
  for (const Pool& pool : pools_) {
    fullest = std::max(
        fullest, static_cast<float>(pool.pages.held()) / static_cast<float>(pool.pages.capacity()));
  }
  return fullest;
}

bool CacheManager::Pool::Needs(int page, int length, PendingStep pending,
                               const CacheLease& lease) const {
  if (!IsWritten(page, length)) return false;
  if (IsWritten(page, pending.reserved) && page >= FirstPageRead(pending.least_computed)) {
    return true;
  }
  return layout.run == 0 || page >= FirstPageRead(length - kMaxUncommittedTokens) ||
         std::ranges::any_of(lease.snapshots, [&](int snapshot) {
           return page >= FirstPageRead(snapshot) && page < snapshot / page_tokens;
         });
}

BlockHash CacheManager::Pool::KeyOf(int page, const CacheLease& lease) const {
  BlockHash key = lease.hashes[page / layout.pages_per_block];
  const int place = page % layout.pages_per_block;
  key[0] ^= static_cast<uint8_t>(place);
  key[1] ^= static_cast<uint8_t>(place >> 8);
  return key;
}

void CacheManager::HashBlocks(int blocks, std::span<const int32_t> tokens,
                              CacheLease& lease) const {
  while (std::ssize(lease.hashes) < blocks) {
    const BlockHash previous = lease.hashes.empty() ? lease.scope : lease.hashes.back();
    lease.hashes.push_back(HashBlock(
        previous, tokens.subspan(lease.hashes.size() * block_tokens_, block_tokens_ + lookahead_)));
  }
}

int CacheManager::CountMatchingBlocks(std::span<const int32_t> tokens, int first,
                                      CacheLease& lease) const {
  const int blocks = (static_cast<int>(tokens.size()) - lookahead_) / block_tokens_;
  for (int block = first; block < blocks; ++block) {
    HashBlocks(block + 1, tokens, lease);
    for (const int index : full_pools_) {
      if (pools_[index].pages.Find(lease.hashes[block]) == kNoPage) return block;
    }
  }
  return blocks;
}

bool CacheManager::HasWindowsAt(int position, const CacheLease& lease) const {
  for (const Pool& pool : pools_) {
    if (pool.layout.window == 0) continue;
    for (int page = pool.FirstPageRead(position); page < position / pool.page_tokens; ++page) {
      if (pool.pages.Find(pool.KeyOf(page, lease)) == kNoPage) return false;
    }
  }
  return true;
}

int CacheManager::CountMissingPages(int pool_index, int length, PendingStep pending,
                                    const CacheLease& lease) const {
  const Pool& pool = pools_[pool_index];
  const std::vector<int32_t>& pages = lease.pages[pool_index];
  int missing = 0;
  for (int page = lease.computed / pool.page_tokens; page * pool.page_tokens < length; ++page) {
    const bool is_held = page < std::ssize(pages) && pages[page] != kNoPage;
    if (!is_held && pool.Needs(page, length, pending, lease)) ++missing;
  }
  return missing;
}

void CacheManager::ReleaseUnneededPages(int pool_index, int length, PendingStep pending,
                                        CacheLease& lease) {
  const Pool& pool = pools_[pool_index];
  const std::span<int32_t> pages = lease.pages[pool_index];
  for (int page = DivideRoundingUp(lease.computed, pool.page_tokens); page < std::ssize(pages);
       ++page) {
    if (!pool.Needs(page, length, pending, lease)) ReleasePage(pool_index, page, lease);
  }
}

void CacheManager::ReleasePage(int pool_index, int place, CacheLease& lease) {
  int32_t& page = lease.pages[pool_index][place];
  if (page == kNoPage) return;
  pools_[pool_index].pages.Release(std::exchange(page, kNoPage));
  lease.changes.emplace_back(pool_index, place);
}

void CacheManager::Publish(int pool_index, int before, const CacheLease& lease) {
  Pool& pool = pools_[pool_index];
  const auto publish = [&](int first_page, int end_position) {
    for (int page = first_page; page < end_position / pool.page_tokens; ++page) {
      pool.pages.Publish(lease.pages[pool_index][page], pool.KeyOf(page, lease));
    }
  };
  if (!pool.is_fixed_state) return publish(before / pool.page_tokens, lease.computed);
  for (const int snapshot : lease.snapshots) {
    if (snapshot > before && snapshot <= lease.computed) {
      publish(pool.FirstPageRead(snapshot), snapshot);
    }
  }
}

}  // namespace conclave::worker
