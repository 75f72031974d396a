// A change to what a rank can take from its caches.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/block_hash.h"

namespace conclave::frontend {

struct CacheEvent {
  enum class Kind : uint8_t { kStored, kRemoved, kAllCleared };
  enum class Medium : uint8_t { kDevice, kHost, kDisk };

  Kind kind = Kind::kStored;
  Medium medium = Medium::kDevice;
  std::vector<BlockId> blocks;
  // As in control::CacheNews::DeviceChange.
  std::optional<BlockId> parent;
  std::vector<int32_t> tokens;
};

// There is at least one event.
using CacheListener = std::function<void(int rank, std::vector<CacheEvent> events)>;

}  // namespace conclave::frontend
