// The blocks that have come to the device's cache and left it, for the coordinator.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/block_hash.h"
#include "conclave/control/control.pb.h"

namespace conclave::worker {

class CacheJournal {
 public:
  explicit CacheJournal(bool keeps_tokens) : keeps_tokens_(keeps_tokens) {}

  // `tokens` are the block's own. They may be empty if they are not known.
  void OnStored(BlockId block, std::optional<BlockId> parent, std::span<const int32_t> tokens);
  void OnRemoved(BlockId block);
  // Moves the changes so far into `news`, which has none.
  void TakeInto(control::CacheNews& news);

 private:
  using Change = control::CacheNews::DeviceChange;

  // Null if there is none, or it is of the other kind.
  Change* Latest(bool removed);

  bool keeps_tokens_;
  control::CacheNews news_;
};

}  // namespace conclave::worker
