#include "worker/tiers/page_mover.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace conclave::worker {
namespace {

// A GPU runs a step ahead, so a tray is away for three steps.
constexpr int kTraysOut = 6;
constexpr int kTraysIn = 4;
constexpr size_t kWriterThreads = 2;

// The page that an item is for, unless its sequence has left or has stopped waiting.
Fetch::Page* PageOf(const std::shared_ptr<Fetch>& fetch, size_t index) {
  return fetch && fetch->outstanding > 0 ? &fetch->pages[index] : nullptr;
}

}  // namespace

size_t PageMover::TrayBytesFor(const CacheLayout& layout, int max_step_tokens) {
  constexpr size_t kSmallest = 32 << 20;
  constexpr size_t kLargest = 128 << 20;
  const size_t step_bytes = layout.BytesPerToken() * max_step_tokens;
  return std::min<size_t>(std::clamp(step_bytes / kTraysIn, kSmallest, kLargest),
                          layout.TotalBytes());
}

PageMover::PageMover(PageMap map, Limits limits, CacheManager& cache, CacheTiers& tiers,
                     Backend& backend)
    : map_(std::move(map)),
      limits_(limits),
      cache_(cache),
      tiers_(tiers),
      backend_(backend),
      writers_(kWriterThreads, /*niceness=*/0),
      readers_(kTraysIn, /*niceness=*/0) {}

absl::StatusOr<std::unique_ptr<PageMover>> PageMover::Create(PageMap map, Limits limits,
                                                             CacheManager& cache, CacheTiers& tiers,
                                                             Backend& backend) {
  for (int pool = 0; pool < map.pool_count(); ++pool) {
    limits.tray_bytes = std::max(limits.tray_bytes, map.BytesInTray(pool));
  }
  std::unique_ptr<PageMover> mover(new PageMover(std::move(map), limits, cache, tiers, backend));
  for (int index = 0; index < kTraysOut + kTraysIn; ++index) {
    ASSIGN_OR_RETURN(Tray tray, Tray::Create(limits.tray_bytes, mover->map_, backend.device()));
    mover->loads_.push_back({.tray = std::move(tray),
                             .way = index < kTraysOut ? Tray::Way::kToHost : Tray::Way::kToDevice});
    mover->Free(mover->loads_.back());
  }
  return mover;
}

absl::Status PageMover::Tend(bool step_is_running) {
  TakeBack(/*may_queue=*/true);
  TierWork& work = cache_.tier_work();
  for (const PageKey& key : std::exchange(work.reused, {})) {
    if (!tiers_.IsFresh(key)) reused_.push_back(key);
  }
  // Half of the trays stay free for the pages that cannot wait.
  while (!reused_.empty() && free_out_.size() > kTraysOut / 2) Save(reused_);
  if (!step_is_running && !copying_.empty()) {
    RETURN_IF_ERROR(backend_.WithoutPeers([&] { return AwaitCopies(); }));
  }
  GiveUpOverdueReads();
  return absl::OkStatus();
}

absl::Status PageMover::SavePublished() {
  std::vector<PageKey>& published = cache_.tier_work().published;
  std::deque<PageKey> keys(published.begin(), published.end());
  published.clear();
  while (!keys.empty()) {
    TakeBack(/*may_queue=*/false);
    if (!free_out_.empty()) {
      Save(keys);
      continue;
    }
    RETURN_IF_ERROR(AwaitCopies());
    Lock lock(mutex_);
    returned_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !written_.empty(); });
  }
  // The report of this step may bring the conversation's next turn, so these must not linger.
  if (!backend_.traits().asynchronous) OnCopied(queued_);
  return absl::OkStatus();
}

absl::Status PageMover::AwaitCopies() {
  if (copying_.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(backend_.device().Synchronize());
  OnCopied(queued_);
  return absl::OkStatus();
}

void PageMover::Queue(Load& load) {
  load.tray.QueueCopies();
  load.number = ++queued_;
  copying_.push_back(&load);
}

void PageMover::OnCopied(uint64_t queued) {
  for (; !copying_.empty() && copying_.front()->number <= queued; copying_.pop_front()) {
    Load& load = *copying_.front();
    if (load.way == Tray::Way::kToHost) {
      Post(writers_, load, [](CacheTiers& tiers, Item& item) { tiers.Write(item.key, item.room); });
      continue;
    }
    for (const Item& item : load.items) {
      const std::shared_ptr<Fetch> fetch = item.fetch.lock();
      Fetch::Page* page = PageOf(fetch, item.index);
      if (page == nullptr) continue;
      page->has_arrived = item.is_whole;
      --fetch->outstanding;
    }
    Free(load);
  }
}

void PageMover::AbandonCopies() {
  for (Load* load : std::exchange(copying_, {})) {
    for (const Item& item : load->items) {
      if (load->way == Tray::Way::kToHost) reused_.push_back(item.key);
      if (const std::shared_ptr<Fetch> fetch = item.fetch.lock()) fetch->outstanding = 0;
    }
    Free(*load);
  }
}

void PageMover::Post(TaskQueue& queue, Load& load, void (*work)(CacheTiers&, Item&)) {
  load.posted_at = Clock::now();
  queue.Post(0, [this, &load, work] {
    for (Item& item : load.items) work(tiers_, item);
    {
      const Lock lock(mutex_);
      (load.way == Tray::Way::kToHost ? written_ : read_).push_back(&load);
    }
    returned_.notify_one();
    tiers_.Wake();
  });
}

void PageMover::TakeBack(bool may_queue) {
  Lock lock(mutex_);
  const std::vector<Load*> written = std::exchange(written_, {});
  const std::vector<Load*> read = may_queue ? std::exchange(read_, {}) : std::vector<Load*>();
  lock.unlock();
  for (Load* load : written) Free(*load);
  for (Load* load : read) CopyToDevice(*load);
}

void PageMover::Free(Load& load) {
  const bool is_out = load.way == Tray::Way::kToHost;
  for (const Item& item : load.items) {
    if (is_out) leaving_.erase(item.key);
  }
  load.items.clear();
  load.tray.Clear();
  (is_out ? free_out_ : free_in_).push_back(&load);
}

void PageMover::Save(std::deque<PageKey>& keys) {
  Load& load = *free_out_.back();
  for (; !keys.empty(); keys.pop_front()) {
    const PageKey& key = keys.front();
    const int32_t page = cache_.FindPage(key);
    if (page == kNoPage || leaving_.contains(key) || tiers_.IsFresh(key)) continue;
    const std::optional<std::span<std::byte>> room = load.tray.Add(key.pool);
    if (!room) break;
    load.tray.Pair(*room, key.pool, page, load.way);
    load.items.push_back({.key = key, .room = *room});
    leaving_.insert(key);
  }
  if (load.items.empty()) return;
  free_out_.pop_back();
  Queue(load);
}

// Sequences take turns by the tray, so a short prefix does not wait for the whole of a long one.
void PageMover::BeginReads() {
  for (std::weak_ptr<Fetch>& fetch : std::exchange(cache_.tier_work().fetches, {})) {
    wanted_.push_back({std::move(fetch)});
  }
  while (!wanted_.empty() && !free_in_.empty()) {
    Load& load = *free_in_.back();
    while (!wanted_.empty()) {
      Wanted wanted = std::move(wanted_.front());
      wanted_.pop_front();
      const std::shared_ptr<Fetch> fetch = wanted.fetch.lock();
      if (!fetch || fetch->outstanding == 0) continue;
      for (; wanted.next < fetch->pages.size(); ++wanted.next) {
        const PageKey& key = fetch->pages[wanted.next].key;
        const std::optional<std::span<std::byte>> room = load.tray.Add(key.pool);
        if (!room) break;
        load.items.push_back({key, *room, fetch, wanted.next});
      }
      if (wanted.next == fetch->pages.size()) continue;
      wanted_.push_back(std::move(wanted));
      break;
    }
    if (load.items.empty()) return;
    free_in_.pop_back();
    reading_.push_back(&load);
    Post(readers_, load,
         [](CacheTiers& tiers, Item& item) { item.is_whole = tiers.Read(item.key, item.room); });
  }
}

void PageMover::CopyToDevice(Load& load) {
  std::erase(reading_, &load);
  for (const Item& item : load.items) {
    const Fetch::Page* page = PageOf(item.fetch.lock(), item.index);
    if (page != nullptr && item.is_whole) {
      load.tray.Pair(item.room, item.key.pool, page->page, load.way);
    }
  }
  Queue(load);
}

void PageMover::GiveUpOverdueReads() {
  const auto give_up = [](const std::weak_ptr<Fetch>& wanted) {
    const std::shared_ptr<Fetch> fetch = wanted.lock();
    if (!fetch || fetch->outstanding == 0) return;
    fetch->outstanding = 0;
    fetch->has_timed_out = true;
  };
  int overdue = 0;
  for (const Load* load : reading_) {
    if (Clock::now() - load->posted_at < limits_.patience) continue;
    ++overdue;
    for (const Item& item : load->items) give_up(item.fetch);
  }
  if (overdue < kTraysIn) return;
  for (const Wanted& wanted : std::exchange(wanted_, {})) give_up(wanted.fetch);
}

}  // namespace conclave::worker
