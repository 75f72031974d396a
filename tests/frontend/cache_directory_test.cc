#include "frontend/requests/cache_directory.h"

#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <gtest/gtest.h>

namespace conclave::frontend {
namespace {

control::CacheNews TierNews(uint64_t id, uint64_t oldest,
                            const std::vector<std::pair<BlockId, uint64_t>>& written) {
  control::CacheNews news;
  control::CacheNews::Tier& tier = *news.add_tiers();
  tier.set_id(id);
  tier.set_oldest_position(oldest);
  for (const auto& [block, position] : written) {
    tier.add_blocks(block);
    tier.add_positions(position);
  }
  return news;
}

TEST(CacheDirectoryTest, ATierIsKnownToAllWhoShareItForAsLongAsOneIsLeft) {
  CacheDirectory directory(3);
  directory.OnNews(0, TierNews(7, 1, {{11, 100}}));
  directory.OnNews(1, TierNews(7, 1, {}));
  directory.OnNews(2, TierNews(8, 1, {{13, 100}}));
  directory.Forget(0);
  EXPECT_FALSE(directory.IsInTiers(0, 11));
  EXPECT_TRUE(directory.IsInTiers(1, 11));
  EXPECT_FALSE(directory.IsInTiers(2, 11));
  EXPECT_EQ(directory.CountBlocks(CacheEvent::Medium::kHost), 2);
  directory.Forget(1);
  EXPECT_EQ(directory.CountBlocks(CacheEvent::Medium::kHost), 1);
}

TEST(CacheDirectoryTest, ABlockGoesWhenItsNewestCopyIsOverwrittenOrLost) {
  CacheDirectory directory(1);
  std::string told;
  directory.set_listener([&](int /*rank*/, const std::vector<CacheEvent>& events) {
    for (const CacheEvent& event : events) {
      told += fmt::format("{}{} ", event.kind == CacheEvent::Kind::kStored ? '+' : '-',
                          fmt::join(event.blocks, ","));
    }
  });
  directory.OnNews(0, TierNews(7, 1, {{11, 100}, {13, 200}, {15, 300}}));
  directory.OnNews(0, TierNews(7, 250, {{11, 400}}));
  // Another rank's news may be older.
  control::CacheNews late = TierNews(7, 1, {{17, 150}, {11, 260}});
  late.mutable_tiers(0)->add_lost_blocks(15);
  directory.OnNews(0, late);
  directory.OnNews(0, TierNews(7, 400, {}));
  EXPECT_TRUE(directory.IsInTiers(0, 11));
  directory.OnNews(0, TierNews(7, 401, {}));
  EXPECT_EQ(told, "+11,13,15 -13 -15 -11 ");
}

}  // namespace
}  // namespace conclave::frontend
