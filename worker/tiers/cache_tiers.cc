#include "worker/tiers/cache_tiers.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include <fmt/core.h>

namespace conclave::worker {
namespace {

// Only a disk that hangs falls so far behind.
constexpr size_t kMostSpills = 1 << 18;
// A rank that stops goes on writing to the disk for so long.
constexpr std::chrono::seconds kLongestDrain{2};
// The coordinator reads a message on its event loop.
constexpr int kMostBlocksInNews = 1 << 14;

bool IsReported(uint64_t tag) { return (tag & 1) != 0; }

}  // namespace

CacheTiers::CacheTiers(std::string identity, int reported_pool, std::unique_ptr<PageLog> host,
                       std::unique_ptr<PageLog> disk)
    : identity_(std::move(identity)), reported_pool_(reported_pool), tiers_(disk ? 2 : 1) {
  tiers_.front().log = std::move(host);
  if (!disk) return;
  tiers_.back().log = std::move(disk);
  spiller_ = std::thread(&CacheTiers::SpillToDisk, this);
}

CacheTiers::~CacheTiers() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  spills_changed_.notify_one();
  if (spiller_.joinable()) spiller_.join();
}

// Those of the reported pool are their blocks' ids, and all others are even.
uint64_t CacheTiers::TagOf(const PageKey& key) const {
  if (key.pool == reported_pool_) return IdOf(key.hash);
  constexpr uint64_t kOddMixer = 0x9E3779B97F4A7C15;
  return (IdOf(key.hash) + kOddMixer * (key.pool + 1)) << 1;
}

PageLog::Name CacheTiers::NameOf(const PageKey& key) const {
  std::string label = fmt::format("{} {} ", identity_, key.pool);
  label.append(key.hash.begin(), key.hash.end());
  return {TagOf(key), std::move(label)};
}

bool CacheTiers::Has(const PageKey& key) const {
  return std::ranges::any_of(tiers_,
                             [tag = TagOf(key)](const Tier& tier) { return tier.log->Has(tag); });
}

bool CacheTiers::Read(const PageKey& key, std::span<std::byte> page) {
  const PageLog::Name name = NameOf(key);
  for (Tier& tier : tiers_) {
    if (!tier.log->Has(name.tag)) continue;
    const bool is_whole = tier.log->Read(name, page);
    const Lock lock(mutex_);
    tier.has_news = true;
    if (is_whole) {
      tier.news.set_read_bytes(tier.news.read_bytes() + page.size());
      return true;
    }
    tier.news.set_failed_reads(tier.news.failed_reads() + 1);
    if (IsReported(name.tag)) tier.news.add_lost_blocks(name.tag);
  }
  return false;
}

void CacheTiers::Write(const PageKey& key, std::span<const std::byte> page) {
  WriteTo(tiers_.front(), NameOf(key), page);
  if (tiers_.size() == 1) return;
  const Lock lock(mutex_);
  if (spills_.size() == kMostSpills) spills_.pop_front();
  spills_.push_back({key, page.size()});
  spills_changed_.notify_one();
}

void CacheTiers::WriteTo(Tier& tier, const PageLog::Name& name, std::span<const std::byte> page) {
  const std::optional<uint64_t> position = tier.log->Write(name, page);
  const Lock lock(mutex_);
  tier.has_news = true;
  if (!position) return tier.news.set_failed_writes(tier.news.failed_writes() + 1);
  tier.news.set_written_bytes(tier.news.written_bytes() + page.size());
  if (IsReported(name.tag)) tier.unreported.push_back({.tag = name.tag, .position = *position});
}

void CacheTiers::SpillToDisk() {
  std::vector<std::byte> page;
  std::optional<std::chrono::steady_clock::time_point> give_up_at;
  while (true) {
    Lock lock(mutex_);
    spills_changed_.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return closing_ || !spills_.empty(); });
    if (closing_ && !give_up_at) give_up_at = std::chrono::steady_clock::now() + kLongestDrain;
    if (spills_.empty() || (give_up_at && std::chrono::steady_clock::now() >= *give_up_at)) return;
    const Spill spill = spills_.front();
    spills_.pop_front();
    const bool is_last = spills_.empty();
    lock.unlock();

    const PageLog::Name name = NameOf(spill.key);
    if (page.size() < spill.bytes) page.resize(spill.bytes);
    const std::span<std::byte> bytes = std::span(page).first(spill.bytes);
    if (!tiers_.back().log->IsFresh(name.tag) && tiers_.front().log->Read(name, bytes)) {
      WriteTo(tiers_.back(), name, bytes);
    }
    if (is_last) Wake();
  }
}

void CacheTiers::Recount() {
  const Lock lock(mutex_);
  for (Tier& tier : tiers_) {
    tier.has_news = true;
    tier.unreported.clear();
    tier.log->ForEach([&](PageLog::Entry entry) {
      if (IsReported(entry.tag)) tier.unreported.push_back(entry);
    });
  }
}

void CacheTiers::TakeNews(control::CacheNews& news) {
  const Lock lock(mutex_);
  for (Tier& tier : tiers_) {
    if (!tier.has_news) continue;
    control::CacheNews::Tier& told = *news.add_tiers() = std::exchange(tier.news, {});
    told.set_id(tier.log->id());
    told.set_on_disk(&tier != &tiers_.front());
    told.set_oldest_position(tier.log->oldest_position());
    for (; !tier.unreported.empty() && told.blocks_size() < kMostBlocksInNews;
         tier.unreported.pop_front()) {
      told.add_blocks(tier.unreported.front().tag);
      told.add_positions(tier.unreported.front().position);
    }
    tier.has_news = !tier.unreported.empty();
  }
}

void CacheTiers::WakeWith(std::function<void()> wake) {
  const Lock lock(mutex_);
  wake_ = std::move(wake);
}

void CacheTiers::Wake() {
  const Lock lock(mutex_);
  if (wake_) wake_();
}

}  // namespace conclave::worker
