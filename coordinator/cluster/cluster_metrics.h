// Conclave's own metrics, by rank and by group.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "conclave/control/control.pb.h"
#include "frontend/metrics/request_metrics.h"
#include "model/model_description.h"

namespace conclave::coordinator {

enum class RankLoss : uint8_t { kDisconnected, kSilent, kFailed, kUnreachable, kDrained };

class ClusterMetrics {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  // Where tokens are routed says which they were. With `hides_routing`, every series that depends
  // on it is in ScrapeExperts alone. `requests` adds its own such series, and must outlive this.
  ClusterMetrics(const std::string& model_name, const model::ModelDescription& model,
                 int rank_count, int group_size, const frontend::RequestMetrics& requests,
                 bool hides_routing);
  ~ClusterMetrics();

  void OnSteps(int rank, const control::StepStatistics& statistics, TimePoint now);
  void OnRankLost(int rank, RankLoss loss);
  void OnEpoch(int group);
  // The group is ready again.
  void OnResumed(int group, std::chrono::nanoseconds pause, bool after_fault);

  // The text format.
  std::string Scrape(const v1::Cluster& cluster, TimePoint now);
  std::string ScrapeExperts() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace conclave::coordinator
