#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace conclave {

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

}  // namespace conclave
