// Lets work that looked quick find out that it is not, so that it can start again among slow work.
#pragma once

#include <cstdint>
#include <limits>
#include <utility>

namespace conclave {

// While one lives, the chat templates that its thread renders may take this many steps in all.
// After that each fails, so whoever made the allowance must ask whether it ran out.
class StepAllowance {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  explicit StepAllowance(int64_t steps) : left_(steps), outer_(std::exchange(Current(), this)) {}
  StepAllowance(const StepAllowance&) = delete;
  StepAllowance& operator=(const StepAllowance&) = delete;
  ~StepAllowance() { Current() = outer_; }

  bool ran_out() const { return left_ < 0; }

  // These two are for the thread's allowance, if it has one.
  static int64_t Left() { return Current() == nullptr ? kUnlimited : Current()->left_; }
  static void Spend(int64_t steps) {
    if (Current() != nullptr) Current()->left_ -= steps;
  }

 private:
  static StepAllowance*& Current() {
    thread_local StepAllowance* current = nullptr;
    return current;
  }

  int64_t left_;
  StepAllowance* outer_;
};

}  // namespace conclave
