// Shows in the log how far a long load of weights has come. A short one logs nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace conclave::worker {

class LoadProgress {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::seconds kFirstLineAfter{2};
  static constexpr std::chrono::seconds kLinePeriod{10};

  // `what` is such as "experts".
  LoadProgress(std::string_view what, uint64_t total_bytes, Clock::time_point start = Clock::now());

  void Add(uint64_t bytes, Clock::time_point now = Clock::now());
  // Logs the time and the rate of the whole, if there was a line before.
  void Finish(Clock::time_point now = Clock::now()) const;

 private:
  std::string Rate(Clock::time_point now) const;

  std::string loader_;
  std::string what_;
  uint64_t total_bytes_;
  uint64_t bytes_ = 0;
  Clock::time_point start_;
  Clock::time_point next_line_;
  bool shown_ = false;
};

}  // namespace conclave::worker
