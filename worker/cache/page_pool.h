// The bookkeeping of one pool of KV cache pages. It never touches the pages themselves.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "base/block_hash.h"

namespace conclave::worker {

inline constexpr int32_t kNoPage = -1;

// A page is held by one or more sequences, or else available. An available page that was published
// keeps its contents, and can be found and held again, until its room is needed.
class PagePool {
 public:
  explicit PagePool(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int held() const { return held_; }
  int available() const { return capacity_ - held_; }
  int holders(int32_t page) const { return pages_[page].holders; }

  // Holds a page to write to; one must be available. It reuses memory that has been touched before
  // it touches more, and evicts the least recently released page only when it must. It then
  // sets `evicted`, if that is given.
  int32_t Allocate(std::optional<BlockHash>* evicted = nullptr);
  void Hold(int32_t page);
  void Release(int32_t page);

  // Makes a held, complete page findable. False if a page with these contents already is.
  bool Publish(int32_t page, const BlockHash& hash);
  // kNoPage if there is none.
  int32_t Find(const BlockHash& hash) const;
  const absl::flat_hash_map<BlockHash, int32_t>& published() const { return published_; }

 private:
  struct Page {
    int holders = 0;
    std::optional<BlockHash> hash;
    // Its neighbours in the order of eviction, while it is published and not held.
    int32_t older = kNoPage;
    int32_t newer = kNoPage;
  };

  void LeaveEvictionOrder(int32_t page);

  int capacity_;
  int held_ = 0;
  std::vector<Page> pages_;  // only those that have ever been allocated
  std::vector<int32_t> empty_;
  int32_t oldest_ = kNoPage;
  int32_t newest_ = kNoPage;
  absl::flat_hash_map<BlockHash, int32_t> published_;
};

}  // namespace conclave::worker
