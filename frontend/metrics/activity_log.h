// The log's periodic line of throughput, queue and cache, in vLLM's words.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace conclave::frontend {

struct Activity {
  // Since the start.
  double computed_prompt_tokens = 0;
  double generated_tokens = 0;
  double finished = 0;
  double preemptions = 0;
  double prefix_queries = 0;
  double prefix_hits = 0;
  double drafted_tokens = 0;
  double accepted_drafts = 0;
  double shed = 0;  // requests refused for load

  // Now.
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;
};

class ActivityLog {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr std::chrono::seconds kPeriod{10};

  explicit ActivityLog(Time start) : last_time_(start) {}

  // Describes the time since the last call. An idle server gets one line that shows it so, and then
  // none. One whose requests stand still is not idle.
  std::optional<std::string> NextLine(const Activity& activity, Time now);

 private:
  Activity last_;
  Time last_time_;
  bool was_busy_ = false;
};

}  // namespace conclave::frontend
