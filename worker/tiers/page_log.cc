#include "worker/tiers/page_log.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <utility>

#include "base/arithmetic.h"
#include "base/block_hash.h"

namespace conclave::worker {

struct PageLog::Header {
  uint64_t id;
  // Where the next page goes. It starts a whole ring in, so no page is at position 0.
  std::atomic<uint64_t> head;
};

struct PageLog::SharedEntry {
  std::atomic<uint64_t> tag;
  std::atomic<uint64_t> position;
};

namespace {

static_assert(std::atomic<uint64_t>::is_always_lock_free);

// One lost block cuts off all of a prefix after it. With these, one bucket in a million overflows.
constexpr uint64_t kBucketEntries = 16;
constexpr uint64_t kEntriesPerPage = 4;
// Only a toy model has pages so small that these two bound its index.
constexpr uint64_t kEntriesAlwaysAllowed = 1 << 22;
constexpr uint64_t kRingBytesPerEntry = 16 << 10;
// A page that is used lasts for at least the other parts of the ring.
constexpr uint64_t kFreshParts = 4;

using Seal = BlockHash;

Seal SealOf(const PageLog::Name& name, std::span<const std::byte> page) {
  const XXH128_hash_t checksum = XXH3_128bits(page.data(), page.size());
  return HashScope(std::string(reinterpret_cast<const char*>(&checksum), sizeof checksum) +
                   name.label);
}

}  // namespace

PageLog::Shape PageLog::Shape::For(uint64_t ring_bytes, size_t page_bytes) {
  const uint64_t entries =
      std::min(kEntriesPerPage * (ring_bytes / page_bytes + 1),
               std::max(kEntriesAlwaysAllowed, ring_bytes / kRingBytesPerEntry));
  return {ring_bytes, RoundUp(entries, kBucketEntries)};
}

size_t PageLog::Shape::table_bytes() const {
  return sizeof(Header) + entries * sizeof(SharedEntry);
}

void PageLog::Format(std::span<std::byte> table, Shape shape,
                     absl::FunctionRef<Entry(uint64_t index)> saved) {
  auto* header = reinterpret_cast<Header*>(table.data());
  auto* entries = reinterpret_cast<SharedEntry*>(header + 1);
  uint64_t head = shape.ring_bytes;
  for (uint64_t index = 0; index < shape.entries; ++index) {
    const Entry entry = saved(index);
    if (entry.position == 0) continue;
    entries[index].tag = entry.tag;
    entries[index].position = entry.position;
    head = std::max(head, entry.end);
  }
  std::random_device random;
  header->id = std::uniform_int_distribution<uint64_t>()(random);
  header->head = head;
}

PageLog::PageLog(std::shared_ptr<std::byte> table, Shape shape, std::unique_ptr<Medium> medium)
    : table_(std::move(table)), shape_(shape), medium_(std::move(medium)) {}

PageLog::Header& PageLog::header() const { return *reinterpret_cast<Header*>(table_.get()); }

std::span<PageLog::SharedEntry> PageLog::entries() const {
  return {reinterpret_cast<SharedEntry*>(&header() + 1), shape_.entries};
}

std::span<PageLog::SharedEntry> PageLog::BucketOf(uint64_t tag) const {
  // The lowest bit says what kind of page it is.
  const uint64_t bucket = (tag >> 1) % (shape_.entries / kBucketEntries);
  return entries().subspan(bucket * kBucketEntries, kBucketEntries);
}

uint64_t PageLog::id() const { return header().id; }

uint64_t PageLog::oldest_position() const {
  return std::max<uint64_t>(header().head - shape_.ring_bytes, 1);
}

std::optional<uint64_t> PageLog::PositionOf(uint64_t tag) const {
  uint64_t newest = 0;
  for (const SharedEntry& entry : BucketOf(tag)) {
    if (entry.tag == tag) newest = std::max(newest, entry.position.load());
  }
  return newest >= oldest_position() ? std::optional(newest) : std::nullopt;
}

bool PageLog::IsFresh(uint64_t tag) const {
  const std::optional<uint64_t> position = PositionOf(tag);
  return position && header().head - *position <= shape_.ring_bytes / kFreshParts;
}

void PageLog::ForEach(absl::FunctionRef<void(Entry)> visit) const {
  const uint64_t oldest = oldest_position();
  for (const SharedEntry& shared : entries()) {
    const Entry entry = {.tag = shared.tag, .position = shared.position};
    if (entry.position >= oldest) visit(entry);
  }
}

std::optional<uint64_t> PageLog::Write(const Name& name, std::span<const std::byte> page) {
  const uint64_t bytes = sizeof(Seal) + page.size();
  if (bytes > shape_.ring_bytes) return std::nullopt;
  const Seal seal = SealOf(name, page);
  const uint64_t position = header().head.fetch_add(bytes);
  if (!WriteAt(position, std::as_bytes(std::span(seal))) ||
      !WriteAt(position + sizeof seal, page)) {
    return std::nullopt;
  }
  Enter({name.tag, position, position + bytes});
  return position;
}

bool PageLog::Read(const Name& name, std::span<std::byte> page) {
  const std::optional<uint64_t> position = PositionOf(name.tag);
  if (!position) return false;
  Seal seal = {};
  if (ReadAt(*position, std::as_writable_bytes(std::span(seal))) &&
      ReadAt(*position + sizeof seal, page) && seal == SealOf(name, page)) {
    return true;
  }
  Forget({.tag = name.tag, .position = *position});
  return false;
}

// It takes the tag's own entry, or else the oldest. Between the two stores the entry names another
// page's place, which at worst makes a reader of that page miss.
void PageLog::Enter(Entry entry) {
  const std::span<SharedEntry> bucket = BucketOf(entry.tag);
  while (true) {
    SharedEntry* chosen = nullptr;
    uint64_t replaced = 0;
    for (SharedEntry& candidate : bucket) {
      const uint64_t position = candidate.position;
      const bool is_own = candidate.tag == entry.tag;
      if (chosen != nullptr && position >= replaced && !is_own) continue;
      chosen = &candidate;
      replaced = position;
      if (is_own) break;
    }
    if (!chosen->position.compare_exchange_strong(replaced, entry.position)) continue;
    chosen->tag = entry.tag;
    return medium_->Save(chosen - entries().data(), entry);
  }
}

void PageLog::Forget(Entry entry) {
  for (SharedEntry& shared : BucketOf(entry.tag)) {
    uint64_t position = entry.position;
    if (shared.tag == entry.tag && shared.position.compare_exchange_strong(position, 0)) {
      medium_->Save(&shared - entries().data(), {});
    }
  }
}

bool PageLog::ReadAt(uint64_t position, std::span<std::byte> to) {
  const uint64_t offset = position % shape_.ring_bytes;
  const size_t before_end = std::min<uint64_t>(to.size(), shape_.ring_bytes - offset);
  return to.size() <= shape_.ring_bytes && medium_->Read(offset, to.first(before_end)) &&
         medium_->Read(0, to.subspan(before_end));
}

bool PageLog::WriteAt(uint64_t position, std::span<const std::byte> from) {
  const uint64_t offset = position % shape_.ring_bytes;
  const size_t before_end = std::min<uint64_t>(from.size(), shape_.ring_bytes - offset);
  return medium_->Write(offset, from.first(before_end)) &&
         medium_->Write(0, from.subspan(before_end));
}

}  // namespace conclave::worker
