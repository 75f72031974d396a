#include "worker/cache/page_pool.h"

#include <utility>

#include "base/status.h"

namespace conclave::worker {

int32_t PagePool::Allocate(std::optional<BlockHash>* evicted) {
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
    if (evicted != nullptr) *evicted = pages_[page].hash;
    published_.erase(*std::exchange(pages_[page].hash, std::nullopt));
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

bool PagePool::Publish(int32_t page, const BlockHash& hash) {
  const bool is_new = published_.emplace(hash, page).second;
  if (is_new) pages_[page].hash = hash;
  return is_new;
}

int32_t PagePool::Find(const BlockHash& hash) const {
  const auto found = published_.find(hash);
  return found == published_.end() ? kNoPage : found->second;
}

void PagePool::LeaveEvictionOrder(int32_t page) {
  const Page& state = pages_[page];
  (state.older == kNoPage ? oldest_ : pages_[state.older].newer) = state.newer;
  (state.newer == kNoPage ? newest_ : pages_[state.newer].older) = state.older;
}

}  // namespace conclave::worker
