#include "base/tiered_queue.h"

#include <algorithm>
#include <utility>

namespace conclave {

TieredQueue::TieredQueue(std::vector<Tier> tiers) : tiers_(std::move(tiers)) {
  for (const Tier& tier : tiers_) queues_.emplace_back(tier.threads, tier.niceness);
}

void TieredQueue::Close() {
  closing_ = true;
  for (TaskQueue& queue : queues_) queue.Close();
}

void TieredQueue::PostTo(size_t tier, size_t size, Job job) {
  queues_[tier].Post(size, [this, tier, size, job = std::move(job)]() mutable {
    const size_t next = std::min(tier + 1, tiers_.size() - 1);
    const bool done = !closing_ && job([&](std::chrono::nanoseconds spent) {
      return closing_ ||
             (next != tier && spent >= tiers_[tier].allowance && queues_[tier].crowded());
    });
    if (!done) PostTo(next, size, std::move(job));
  });
}

}  // namespace conclave
