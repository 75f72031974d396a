#include "worker/cache/page_pool.h"

#include <bit>
#include <utility>

#include <absl/hash/hash.h>

#include "base/status.h"

namespace conclave::worker {

PagePool::PagePool(int capacity)
    : capacity_(capacity), buckets_(std::bit_ceil<size_t>(capacity), kNoPage) {
  pages_.reserve(capacity);
  empty_.reserve(capacity);
}

int32_t PagePool::Allocate() {
  CONCLAVE_CHECK(available() > 0);
  int32_t page = kNoPage;
  if (!empty_.empty()) {
    page = empty_.back();
    empty_.pop_back();
  } else if (std::ssize(pages_) < capacity_) {
    page = static_cast<int32_t>(pages_.size());
    pages_.emplace_back();
  } else {
    page = oldest_;
    LeaveEvictionOrder(page);
    Unpublish(page);
  }
  pages_[page].holders = 1;
  ++held_;
  return page;
}

void PagePool::Hold(int32_t page) {
  if (pages_[page].holders++ > 0) return;
  LeaveEvictionOrder(page);
  ++held_;
}

void PagePool::Release(int32_t page) {
  Page& state = pages_[page];
  CONCLAVE_CHECK(state.holders > 0);
  if (--state.holders > 0) return;
  --held_;
  if (state.hash) {
    (newest_ == kNoPage ? oldest_ : pages_[newest_].newer) = page;
    state.older = std::exchange(newest_, page);
    state.newer = kNoPage;
  } else {
    empty_.push_back(page);
  }
}

void PagePool::Publish(int32_t page, const BlockHash& hash) {
  if (Find(hash) != kNoPage) return;
  pages_[page].hash = hash;
  pages_[page].next_in_bucket = std::exchange(buckets_[BucketOf(hash)], page);
}

int32_t PagePool::Find(const BlockHash& hash) const {
  int32_t page = buckets_[BucketOf(hash)];
  while (page != kNoPage && pages_[page].hash != hash) page = pages_[page].next_in_bucket;
  return page;
}

// Abseil's hash differs between processes, so a client cannot choose prompts that share a bucket.
size_t PagePool::BucketOf(const BlockHash& hash) const {
  return absl::HashOf(hash) & (buckets_.size() - 1);
}

void PagePool::Unpublish(int32_t page) {
  int32_t* link = &buckets_[BucketOf(*std::exchange(pages_[page].hash, std::nullopt))];
  while (*link != page) link = &pages_[*link].next_in_bucket;
  *link = pages_[page].next_in_bucket;
}

void PagePool::LeaveEvictionOrder(int32_t page) {
  const Page& state = pages_[page];
  (state.older == kNoPage ? oldest_ : pages_[state.older].newer) = state.newer;
  (state.newer == kNoPage ? newest_ : pages_[state.newer].older) = state.older;
}

}  // namespace conclave::worker
