// Which blocks each rank has on its device and in its machine's tiers, as the ranks report it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <queue>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "conclave/control/control.pb.h"
#include "frontend/api/cache_event.h"

namespace conclave::frontend {

class CacheDirectory {
 public:
  explicit CacheDirectory(int rank_count) : ranks_(rank_count) {}

  // It hears of a tier's changes once for each rank that shares the tier.
  void set_listener(CacheListener listener) { listener_ = std::move(listener); }

  void OnNews(int rank, const control::CacheNews& news);
  // The rank has left. Its tiers stay known for as long as another rank shares them.
  void Forget(int rank);

  bool IsOnDevice(int rank, BlockId block) const { return ranks_[rank].device.contains(block); }
  bool IsInTiers(int rank, BlockId block) const;
  // Over all machines. Not for the device.
  int64_t CountBlocks(CacheEvent::Medium medium) const;

 private:
  using Events = std::vector<CacheEvent>;
  using Placed = std::pair<uint64_t, BlockId>;  // a position, and what was written there

  struct Tier {
    CacheEvent::Medium medium = CacheEvent::Medium::kHost;
    std::vector<int> ranks;
    uint64_t oldest_position = 0;
    absl::flat_hash_map<BlockId, uint64_t> positions;
    // It also has the earlier places of a block that was written again.
    std::priority_queue<Placed, std::vector<Placed>, std::greater<>> by_age;

    Events Apply(const control::CacheNews::Tier& news);
  };
  struct Rank {
    absl::flat_hash_set<BlockId> device;
    std::vector<const Tier*> tiers;
  };

  void Tell(int rank, Events events) const;

  std::vector<Rank> ranks_;
  std::map<uint64_t, Tier> tiers_;  // by id
  CacheListener listener_;
};

}  // namespace conclave::frontend
