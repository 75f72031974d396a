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
// A page that fails is forgotten, so the next try finds the part of the prefix before it. One that
// keeps failing is not worth more.
constexpr int kMostFailedFetches = 2;

}  // namespace

CacheManager::CacheManager(const CacheLayout& layout, bool prefix_caching, const LowerTiers* tiers,
                           bool journals_tokens)
    : blocks_{layout.block_tokens, layout.lookahead},
      prefix_caching_(prefix_caching),
      leading_pool_(layout.LeadingPool()),
      journal_(journals_tokens),
      tiers_(tiers) {
  for (const PoolLayout& pool : layout.pools) {
    if (pool.has_whole_pages) passing_tokens_ = kReplyOpeningTokens;
    if (pool.window == 0) full_pools_.push_back(pool_count());
    pools_.push_back(
        {pool, layout.PageTokens(pool), layout.IsFixedState(pool), PagePool(pool.pages)});
  }
}

void CacheManager::ClaimPrefix(std::span<const int32_t> tokens, CacheLease& lease) {
  const auto matching = [&](Reach reach) {
    return CountMatchingBlocks(tokens, 0, reach, lease) * block_tokens();
  };
  lease.computed = 0;
  if (prefix_caching_) {
    const int lasting = std::max(lease.prompt_length - 1 - passing_tokens_, 0);
    lease.snapshots = {lasting / block_tokens() * block_tokens(), matching(ReachOf(lease))};
    lease.computed = LastResumable(lease.snapshots.back(), ReachOf(lease), lease);
  }

  lease.pages.resize(pools_.size());
  std::vector<Fetch::Page> absent;
  for (int index = 0; index < pool_count(); ++index) {
    Pool& pool = pools_[index];
    std::vector<int32_t>& pages = lease.pages[index];
    pages.assign(lease.computed / pool.page_tokens, kNoPage);
    for (int page = pool.FirstPageRead(lease.computed); page < std::ssize(pages); ++page) {
      const PageKey key = {index, pool.KeyOf(page, lease)};
      pages[page] = FindPage(key);
      pages[page] == kNoPage ? absent.push_back({key, page, kNoPage})
                             : pool.pages.Hold(pages[page]);
    }
  }
  if (absent.empty()) return;
  lease.fetch = std::make_shared<Fetch>(Fetch{.pages = std::move(absent)});
  lease.fetched = lease.computed - LastResumable(matching(Reach::kDevice), Reach::kDevice, lease);
}

void CacheManager::NoteReuse(const CacheLease& lease) {
  if (tiers_ == nullptr) return;
  for (int index = 0; index < pool_count(); ++index) {
    const Pool& pool = pools_[index];
    const int end = lease.computed / pool.page_tokens;
    for (int page = pool.FirstPageRead(lease.computed); page < end; ++page) {
      tier_work_.reused.push_back({index, pool.KeyOf(page, lease)});
    }
  }
}

bool CacheManager::WouldFetchTwice(const CacheLease& lease) const {
  return lease.fetch && std::ranges::any_of(lease.fetch->pages, [&](const Fetch::Page& page) {
           return arriving_.contains(page.key);
         });
}

bool CacheManager::BeginFetch(CacheLease& lease) {
  std::vector<Fetch::Page>& absent = lease.fetch->pages;
  std::vector<int> missing(pools_.size());
  for (const Fetch::Page& page : absent) {
    if (++missing[page.key.pool] > pools_[page.key.pool].pages.available()) return false;
  }
  for (Fetch::Page& page : absent) {
    page.page = lease.pages[page.key.pool][page.place] = AllocatePage(page.key.pool);
    arriving_.insert(page.key);
  }
  lease.fetch->outstanding = absent.size();
  tier_work_.fetches.push_back(lease.fetch);
  return true;
}

bool CacheManager::EndFetch(std::span<const int32_t> tokens, CacheLease& lease) {
  bool is_whole = true;
  for (const Fetch::Page& page : lease.fetch->pages) {
    is_whole &= page.has_arrived;
    if (page.has_arrived) PublishPage(page.key.pool, page.place, tokens, lease);
  }
  if (!is_whole) lease.failed_fetches += lease.fetch->has_timed_out ? kMostFailedFetches : 1;
  DropFetch(lease);
  if (is_whole) NoteReuse(lease);
  return is_whole;
}

void CacheManager::DropFetch(CacheLease& lease) {
  const std::shared_ptr<Fetch> fetch = std::exchange(lease.fetch, nullptr);
  if (!fetch || fetch->pages.front().page == kNoPage) return;
  for (const Fetch::Page& page : fetch->pages) arriving_.erase(page.key);
}

int CacheManager::GuessPrefix(std::span<const int32_t> tokens, int found, CacheLease& lease) const {
  if (!prefix_caching_ || full_pools_.empty()) return 0;
  // The device evicts a prefix from its end, so its last block vouches for the others.
  const int last = std::max(0, found / block_tokens() - 1);
  const int blocks = CountMatchingBlocks(tokens, last, ReachOf(lease), lease);
  return block_tokens() *
         (blocks > last ? blocks : CountMatchingBlocks(tokens, 0, ReachOf(lease), lease));
}

int CacheManager::FreeBlocks() const {
  int blocks = std::numeric_limits<int>::max();
  for (const int index : full_pools_) blocks = std::min(blocks, pools_[index].pages.available());
  return blocks;
}

int CacheManager::MissingBlocks(const CacheLease& lease, int length) const {
  if (full_pools_.empty()) return 0;
  auto held = static_cast<int>(lease.pages.front().size());
  if (lease.fetch && lease.fetch->pages.front().page == kNoPage) {
    held -= static_cast<int>(std::ranges::count(lease.pages[leading_pool_], kNoPage));
  }
  return std::max(0, DivideRoundingUp(length, block_tokens()) - held);
}

int CacheManager::BlocksHeldAlone(const CacheLease& lease) const {
  if (full_pools_.empty()) return 0;
  const PagePool& pool = pools_[full_pools_.front()].pages;
  return static_cast<int>(std::ranges::count_if(
      lease.pages[full_pools_.front()],
      [&](int32_t page) { return page != kNoPage && pool.holders(page) == 1; }));
}

bool CacheManager::Reserve(int length, CacheLease& lease, PendingStep pending) {
  CONCLAVE_CHECK(lease.fetch == nullptr);
  bool is_complete = true;
  for (int index = 0; index < pool_count(); ++index) {
    if (pools_[index].layout.run > 0) ReleaseUnneededPages(index, length, pending, lease);
    const int missing = CountMissingPages(index, length, pending, lease);
    if (pools_[index].pages.available() < missing) return false;
    is_complete &= missing == 0;
  }
  if (is_complete) return true;

  const size_t blocks =
      std::max<size_t>(DivideRoundingUp(length, block_tokens()), lease.pages.front().size());
  for (int index = 0; index < pool_count(); ++index) {
    Pool& pool = pools_[index];
    std::vector<int32_t>& pages = lease.pages[index];
    const auto old_size = static_cast<int>(pages.size());
    pages.resize(blocks * pool.layout.pages_per_block, kNoPage);
    for (int page = old_size; page < std::ssize(pages); ++page)
      lease.changes.emplace_back(index, page);
    for (int page = lease.computed / pool.page_tokens; page * pool.page_tokens < length; ++page) {
      if (pages[page] == kNoPage && pool.Needs(page, length, pending, lease)) {
        pages[page] = AllocatePage(index);
        if (page < old_size) lease.changes.emplace_back(index, page);
      }
    }
  }
  return true;
}

void CacheManager::Commit(std::span<const int32_t> tokens, CacheLease& lease) {
  const int before = std::exchange(lease.computed, static_cast<int>(tokens.size()) - lookahead());
  if (prefix_caching_) {
    HashBlocks(lease.scope, tokens, blocks_, blocks_.CountIn(tokens), lease.hashes);
  }
  for (int index = 0; index < pool_count(); ++index) {
    if (prefix_caching_) Publish(index, before, tokens, lease);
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
  DropFetch(lease);
  lease.changes.clear();
  lease.computed = 0;
  lease.fetched = 0;
}

void CacheManager::Recount() {
  control::CacheNews stale;
  journal_.TakeInto(stale);
  for (const auto& [hash, page] : pools_[leading_pool_].pages.published()) {
    journal_.OnStored(IdOf(hash), std::nullopt, {});
  }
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
  // Not in the first byte, of which IdOf loses a bit.
  key[1] ^= static_cast<uint8_t>(place);
  key[2] ^= static_cast<uint8_t>(place >> 8);
  return key;
}

CacheManager::Reach CacheManager::ReachOf(const CacheLease& lease) const {
  const bool fetches = tiers_ != nullptr && lease.failed_fetches < kMostFailedFetches;
  return fetches ? Reach::kAllTiers : Reach::kDevice;
}

bool CacheManager::Has(const PageKey& key, Reach reach) const {
  return FindPage(key) != kNoPage || (reach == Reach::kAllTiers && tiers_->Has(key));
}

int CacheManager::CountMatchingBlocks(std::span<const int32_t> tokens, int first, Reach reach,
                                      CacheLease& lease) const {
  const int blocks = blocks_.CountIn(tokens);
  for (int block = first; block < blocks; ++block) {
    HashBlocks(lease.scope, tokens, blocks_, block + 1, lease.hashes);
    for (const int index : full_pools_) {
      if (!Has({index, lease.hashes[block]}, reach)) return block;
    }
  }
  return blocks;
}

bool CacheManager::HasWindowsAt(int position, const CacheLease& lease) const {
  return HasWindowsAt(position, ReachOf(lease), lease);
}

bool CacheManager::HasWindowsAt(int position, Reach reach, const CacheLease& lease) const {
  for (int index = 0; index < pool_count(); ++index) {
    const Pool& pool = pools_[index];
    if (pool.layout.window == 0) continue;
    for (int page = pool.FirstPageRead(position); page < position / pool.page_tokens; ++page) {
      if (!Has({index, pool.KeyOf(page, lease)}, reach)) return false;
    }
  }
  return true;
}

// A window needs only the last few blocks, so a longer prefix may be usable where a shorter is not.
int CacheManager::LastResumable(int position, Reach reach, const CacheLease& lease) const {
  while (position > 0 && !HasWindowsAt(position, reach, lease)) position -= block_tokens();
  return position;
}

int32_t CacheManager::AllocatePage(int pool_index) {
  std::optional<BlockHash> evicted;
  const int32_t page = pools_[pool_index].pages.Allocate(&evicted);
  if (evicted && pool_index == leading_pool_) journal_.OnRemoved(IdOf(*evicted));
  return page;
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

bool CacheManager::PublishPage(int pool_index, int place, std::span<const int32_t> tokens,
                               const CacheLease& lease) {
  Pool& pool = pools_[pool_index];
  if (!pool.pages.Publish(lease.pages[pool_index][place], pool.KeyOf(place, lease))) return false;
  if (pool_index != leading_pool_) return true;
  journal_.OnStored(IdOf(lease.hashes[place]),
                    place > 0 ? std::optional(IdOf(lease.hashes[place - 1])) : std::nullopt,
                    tokens.subspan(static_cast<size_t>(place) * block_tokens(), block_tokens()));
  return true;
}

void CacheManager::Publish(int pool_index, int before, std::span<const int32_t> tokens,
                           const CacheLease& lease) {
  const Pool& pool = pools_[pool_index];
  const auto publish = [&](int first_page, int end_position) {
    for (int page = first_page; page < end_position / pool.page_tokens; ++page) {
      const bool is_new = PublishPage(pool_index, page, tokens, lease);
      if (tiers_ == nullptr) continue;
      (is_new ? tier_work_.published : tier_work_.reused)
          .push_back({pool_index, pool.KeyOf(page, lease)});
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
