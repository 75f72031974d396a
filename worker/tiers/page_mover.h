// Carries pages between a rank's device and its tiers, while the rank steps:
//
//   out:  the device copies pages to a tray   ─▶  a thread seals them into host memory
//   in:   a thread reads and checks pages     ─▶  the device copies them from the tray
//
// The copies are queued between steps, so the device's own order keeps them apart from the steps
// that use the same pages. A copy counts only once a wait behind it has succeeded, since a device
// drops what it has queued when an epoch ends.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include <absl/container/flat_hash_set.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "base/task_queue.h"
#include "worker/backend/backend.h"
#include "worker/cache/cache_manager.h"
#include "worker/tiers/cache_tiers.h"
#include "worker/tiers/trays.h"

namespace conclave::worker {

// Only the stepping thread may use it.
class PageMover {
 public:
  struct Limits {
    size_t tray_bytes = 0;  // raised to hold the largest page
    // After this long a read is given up, and its sequences compute their prefixes.
    std::chrono::milliseconds patience = std::chrono::seconds(5);
  };
  // For trays that take a few steps' pages between them.
  static size_t TrayBytesFor(const CacheLayout& layout, int max_step_tokens);

  // The references must outlive the mover.
  static absl::StatusOr<std::unique_ptr<PageMover>> Create(PageMap map, Limits limits,
                                                           CacheManager& cache, CacheTiers& tiers,
                                                           Backend& backend);

  // Before a plan is made, and never while one waits to be queued. It waits for nothing but, if no
  // step is running, for its own copies.
  absl::Status Tend(bool step_is_running);
  // After a plan is made, for the sequences that it has admitted and those that wait for a tray.
  void BeginReads();
  // After a commit. It waits only if the host has fallen several steps behind.
  absl::Status SavePublished();

  // How many trays the device has been given so far.
  uint64_t queued() const { return queued_; }
  // A wait has succeeded that stood behind so many.
  void OnCopied(uint64_t queued);
  // The epoch is over, and the device idle.
  void AbandonCopies();

 private:
  using Clock = std::chrono::steady_clock;

  struct Item {
    PageKey key;
    std::span<std::byte> room;
    // For a page on its way in.
    std::weak_ptr<Fetch> fetch;
    size_t index = 0;
    bool is_whole = false;
  };
  struct Load {
    Tray tray;
    Tray::Way way = Tray::Way::kToHost;
    std::vector<Item> items;
    uint64_t number = 0;  // among those that the device was given
    Clock::time_point posted_at;
  };
  struct Wanted {
    std::weak_ptr<Fetch> fetch;
    size_t next = 0;
  };

  PageMover(PageMap map, Limits limits, CacheManager& cache, CacheTiers& tiers, Backend& backend);

  absl::Status AwaitCopies();
  void Queue(Load& load);
  // Runs `work` on each item on another thread, and then hands the load back.
  void Post(TaskQueue& queue, Load& load, void (*work)(CacheTiers&, Item&));
  // Frees the loads that were written, and queues those that were read.
  void TakeBack(bool may_queue);
  void Free(Load& load);

  // Sends off a free tray with as many of the pages as it holds, unless none of them needs saving.
  void Save(std::deque<PageKey>& keys);
  void CopyToDevice(Load& load);
  void GiveUpOverdueReads();

  const PageMap map_;
  const Limits limits_;
  CacheManager& cache_;
  CacheTiers& tiers_;
  Backend& backend_;
  std::deque<Load> loads_;
  std::vector<Load*> free_out_;
  std::vector<Load*> free_in_;
  std::deque<Load*> copying_;   // in the device's order
  std::vector<Load*> reading_;  // until the device is given them
  uint64_t queued_ = 0;

  std::deque<PageKey> reused_;
  absl::flat_hash_set<PageKey> leaving_;  // in the trays on their way out
  std::deque<Wanted> wanted_;

  Mutex mutex_;
  std::condition_variable returned_;
  std::vector<Load*> written_ ABSL_GUARDED_BY(mutex_);
  std::vector<Load*> read_ ABSL_GUARDED_BY(mutex_);

  // These are last, so that their threads end first. A slow disk holds up only the second.
  TaskQueue writers_;
  TaskQueue readers_;
};

}  // namespace conclave::worker
