// What the cache's books know of the tiers below the device, and what they ask of them.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/block_hash.h"

namespace conclave::worker {

// What a page is published as.
struct PageKey {
  int pool = 0;
  BlockHash hash = {};

  bool operator==(const PageKey&) const = default;
  template <typename State>
  friend State AbslHashValue(State state, const PageKey& key) {
    return State::combine(std::move(state), key.pool, key.hash);
  }
};

class LowerTiers {
 public:
  virtual ~LowerTiers() = default;
  // Quick, and only a hint: the page may yet fail to arrive.
  virtual bool Has(const PageKey& key) const = 0;
};

// The pages of one sequence's prefix that are on their way to the device. Only the sequence owns
// it, so its pages are the mover's to write for as long as it exists.
struct Fetch {
  struct Page {
    PageKey key;
    int place = 0;  // in the sequence's table
    int32_t page = 0;
    bool has_arrived = false;
  };

  std::vector<Page> pages;
  // Pages that are still to arrive or to fail. The mover sets it to 0 if it gives up.
  size_t outstanding = 0;
  bool has_timed_out = false;
};

// Since the mover last took it.
struct TierWork {
  // These must be copied before the next step is planned, which may take their pages.
  std::vector<PageKey> published;
  // These are in use again, and so should not be the next that a tier overwrites.
  std::vector<PageKey> reused;
  std::vector<std::weak_ptr<Fetch>> fetches;
};

}  // namespace conclave::worker
