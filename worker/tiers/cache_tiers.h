// The tiers below a rank's device: host memory, and perhaps a disk behind it. Pages are written
// through, so each tier also has what the one above it has.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"
#include "worker/cache/lower_tiers.h"
#include "worker/tiers/page_log.h"

namespace conclave::worker {

// Thread-safe.
class CacheTiers final : public LowerTiers {
 public:
  // `identity` stands for all that a page's bytes depend on besides its tokens. The coordinator
  // hears of the pages of `reported_pool`. `disk` may be null.
  CacheTiers(std::string identity, int reported_pool, std::unique_ptr<PageLog> host,
             std::unique_ptr<PageLog> disk);
  ~CacheTiers() override;

  bool Has(const PageKey& key) const override;
  // Whether Write would gain little.
  bool IsFresh(const PageKey& key) const { return tiers_.front().log->IsFresh(TagOf(key)); }
  // It may wait for the disk.
  bool Read(const PageKey& key, std::span<std::byte> page);
  // It never does: the page goes on from host memory later, if it is still there by then.
  void Write(const PageKey& key, std::span<const std::byte> page);

  // Makes news of all that the tiers hold.
  void Recount();
  // Adds what has happened since, or a first part of it.
  void TakeNews(control::CacheNews& news);
  // Wake calls `wake`, which may be null, and so does a write to the disk.
  void WakeWith(std::function<void()> wake);
  void Wake();

 private:
  struct Tier {
    std::unique_ptr<PageLog> log;
    // These are guarded by the mutex.
    bool has_news = false;
    control::CacheNews::Tier news;
    std::deque<PageLog::Entry> unreported;
  };
  struct Spill {
    PageKey key;
    size_t bytes = 0;
  };

  uint64_t TagOf(const PageKey& key) const;
  PageLog::Name NameOf(const PageKey& key) const;
  void WriteTo(Tier& tier, const PageLog::Name& name, std::span<const std::byte> page);
  void SpillToDisk();

  const std::string identity_;
  const int reported_pool_;
  std::vector<Tier> tiers_;  // the host's, and then the disk's

  Mutex mutex_;
  std::condition_variable spills_changed_;
  std::deque<Spill> spills_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
  std::thread spiller_;
};

}  // namespace conclave::worker
