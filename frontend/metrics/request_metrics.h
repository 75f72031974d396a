// The metrics of requests, mostly under vLLM's names. Each is one series for the whole cluster,
// because gateways read a single series of a name and do not sum them.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "conclave/control/control.pb.h"
#include "frontend/metrics/activity_log.h"
#include "frontend/metrics/tier_metrics.h"

namespace conclave::frontend {

using Clock = std::chrono::steady_clock;

// When a request reached each stage, as the coordinator saw it.
struct RequestTimes {
  Clock::time_point arrival;
  std::optional<Clock::time_point> scheduled;
  std::optional<Clock::time_point> first_token;
  std::optional<Clock::time_point> last_token;
  int tokens = 0;          // by the time of last_token. A reply may withhold its own
  int fetched_tokens = 0;  // as in control::Progress
};

enum class Abandonment : uint8_t { kTimeout, kSuspect };

class RequestMetrics {
 public:
  // The model's `max_positions` is the context if the settings give none.
  RequestMetrics(const std::string& model_name, const control::EngineSettings& settings,
                 int max_positions = 0);
  ~RequestMetrics();

  void OnStep(const control::StepReport& report);
  // Counts a reply's tokens, and notes their time in `times`.
  void OnReply(const v1::GenerateReply& reply, Clock::time_point now, RequestTimes& times);
  // After OnReply for the last reply.
  void OnFinished(const v1::GenerateReply& last, int max_tokens, const RequestTimes& times);
  // All `choices` of one prompt have finished, the longest with `most_tokens`.
  void OnPromptAnswered(int choices, int most_tokens);
  void OnAborted();
  void OnFailed();
  void OnResumed();
  // Besides OnFailed.
  void OnAbandoned(Abandonment why);
  // What all open requests hold, and the budget for that.
  void SetRequestMemory(size_t held_bytes, size_t limit_bytes);

  TierMetrics& tiers() { return tiers_; }

  // All but `shed`. `unassigned` requests are waiting for a rank.
  Activity Summarize(const v1::Cluster& cluster, int unassigned) const;
  // The text format.
  std::string Scrape(const v1::Cluster& cluster, int unassigned);
  // The rest: what depends on where tokens were routed.
  std::string ScrapeRouting() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
  TierMetrics tiers_;
};

}  // namespace conclave::frontend
