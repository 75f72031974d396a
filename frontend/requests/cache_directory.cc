#include "frontend/requests/cache_directory.h"

#include <algorithm>

namespace conclave::frontend {

void CacheDirectory::OnNews(int rank, const control::CacheNews& news) {
  Events events;
  for (const control::CacheNews::DeviceChange& change : news.device()) {
    for (const BlockId block : change.blocks()) {
      if (change.removed()) {
        ranks_[rank].device.erase(block);
      } else {
        ranks_[rank].device.insert(block);
      }
    }
    if (!listener_) continue;
    events.push_back(
        {.kind = change.removed() ? CacheEvent::Kind::kRemoved : CacheEvent::Kind::kStored,
         .blocks = {change.blocks().begin(), change.blocks().end()},
         .parent = change.has_parent() ? std::optional(change.parent()) : std::nullopt,
         .tokens = {change.tokens().begin(), change.tokens().end()}});
  }
  Tell(rank, std::move(events));

  for (const control::CacheNews::Tier& told : news.tiers()) {
    Tier& tier = tiers_[told.id()];
    tier.medium = told.on_disk() ? CacheEvent::Medium::kDisk : CacheEvent::Medium::kHost;
    if (std::ranges::count(tier.ranks, rank) == 0) {
      tier.ranks.push_back(rank);
      ranks_[rank].tiers.push_back(&tier);
    }
    const Events changes = tier.Apply(told);
    for (const int sharer : tier.ranks) Tell(sharer, changes);
  }
}

// The ranks of a machine report in any order, so a block may be gone by the time it is told of.
CacheDirectory::Events CacheDirectory::Tier::Apply(const control::CacheNews::Tier& news) {
  CacheEvent removed = {.kind = CacheEvent::Kind::kRemoved, .medium = medium};
  CacheEvent stored = {.kind = CacheEvent::Kind::kStored, .medium = medium};
  for (const BlockId block : news.lost_blocks()) {
    if (positions.erase(block) > 0) removed.blocks.push_back(block);
  }
  oldest_position = std::max(oldest_position, news.oldest_position());
  for (int index = 0; index < std::min(news.blocks_size(), news.positions_size()); ++index) {
    const BlockId block = news.blocks(index);
    const uint64_t position = news.positions(index);
    if (position < oldest_position) continue;
    const auto [known, is_new] = positions.try_emplace(block, position);
    if (is_new) stored.blocks.push_back(block);
    if (is_new || position > known->second) by_age.emplace(known->second = position, block);
  }
  for (; !by_age.empty() && by_age.top().first < oldest_position; by_age.pop()) {
    const auto [position, block] = by_age.top();
    const auto known = positions.find(block);
    if (known == positions.end() || known->second != position) continue;
    positions.erase(known);
    removed.blocks.push_back(block);
  }
  Events events;
  if (!removed.blocks.empty()) events.push_back(std::move(removed));
  if (!stored.blocks.empty()) events.push_back(std::move(stored));
  return events;
}

void CacheDirectory::Forget(int rank) {
  ranks_[rank] = {};
  for (auto& [id, tier] : tiers_) std::erase(tier.ranks, rank);
  std::erase_if(tiers_, [](const auto& entry) { return entry.second.ranks.empty(); });
  Tell(rank, {{.kind = CacheEvent::Kind::kAllCleared}});
}

bool CacheDirectory::IsInTiers(int rank, BlockId block) const {
  return std::ranges::any_of(ranks_[rank].tiers,
                             [&](const Tier* tier) { return tier->positions.contains(block); });
}

int64_t CacheDirectory::CountBlocks(CacheEvent::Medium medium) const {
  int64_t blocks = 0;
  for (const auto& [id, tier] : tiers_) {
    if (tier.medium == medium) blocks += std::ssize(tier.positions);
  }
  return blocks;
}

void CacheDirectory::Tell(int rank, Events events) const {
  if (listener_ && !events.empty()) listener_(rank, std::move(events));
}

}  // namespace conclave::frontend
