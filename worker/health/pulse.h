// How the thread that steps shows that it is not hung.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace conclave::worker {

// What may be expected of the thread in what it is doing now.
enum class Pace : uint8_t {
  kPrompt,     // it beats, or computes
  kSlow,       // it may block: on a disk, a GPU or a connection
  kUnwatched,  // no group waits for it
};

// Thread-safe.
class Pulse {
 public:
  // After a piece of work, or on waking in a wait that has a deadline of its own.
  void Beat() { beats_.fetch_add(1, std::memory_order_relaxed); }
  void Begin(Pace pace) {
    pace_ = pace;
    Beat();
  }

  uint64_t beats() const { return beats_.load(std::memory_order_relaxed); }
  Pace pace() const { return pace_; }

 private:
  std::atomic<uint64_t> beats_ = 0;
  std::atomic<Pace> pace_ = Pace::kUnwatched;
};

// Judges a pulse from regular looks at it. It counts looks and not the clock, so a process that was
// frozen as a whole does not blame itself when it thaws.
class StallDetector {
 public:
  struct Limits {
    // At a prompt pace, with neither a beat nor processor time; or on a GPU that is stuck by
    // itself.
    std::chrono::milliseconds blocked;
    std::chrono::milliseconds beatless;
  };

  explicit StallDetector(Limits limits) : limits_(limits) {}

  // `processor_time` is the thread's so far, and `gpu_stuck` whether its GPU has stood still with
  // no peer to wait for. Returns what is wrong, if the thread has stalled.
  std::optional<std::string> Look(const Pulse& pulse, std::chrono::nanoseconds processor_time,
                                  bool gpu_stuck, std::chrono::milliseconds since_last_look);

 private:
  Limits limits_;
  uint64_t beats_ = 0;
  std::chrono::nanoseconds processor_time_{};
  std::chrono::milliseconds blocked_for_{};
  std::chrono::milliseconds beatless_for_{};
  std::chrono::milliseconds gpu_stuck_for_{};
};

}  // namespace conclave::worker
