// What a gRPC port counts in order to limit its callers.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace conclave::net {

// A token bucket: `most` units may be spent at once, and one comes back in each period.
class Allowance {
 public:
  using Time = std::chrono::steady_clock::time_point;

  Allowance(int most, std::chrono::microseconds period) : most_(most), period_(period) {}

  // Spends nothing if there is too little.
  bool Spend(size_t units, Time now) {
    const Time full_at = std::max(full_at_, now) + static_cast<int>(units) * period_;
    if (full_at - now > most_ * period_) return false;
    full_at_ = full_at;
    return true;
  }

 private:
  int most_;
  std::chrono::microseconds period_;
  Time full_at_;
};

// An estimate of the memory that gRPC holds for some calls.
//
// gRPC queues new calls without limit, and keeps one there even if it is cancelled, times out or
// loses its connection. Only a reply shows that a call has left the queue, so one that ends without
// any fades from the count, more slowly than the queue empties.
class CallLoad {
 public:
  // Without its metadata and its messages.
  static constexpr size_t kBytesOfACall = 16 << 10;

  size_t bytes() const { return open_ + fading_; }

  void Open(size_t bytes) { open_ += bytes; }
  void End(size_t bytes, bool replied) {
    open_ -= bytes;
    if (!replied) fading_ += bytes;
  }
  // To be called once a second.
  void Fade() { fading_ -= std::min(fading_, 2048 * kBytesOfACall); }

 private:
  size_t open_ = 0;
  size_t fading_ = 0;
};

}  // namespace conclave::net
