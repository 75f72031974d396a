// The coordinator without its sockets: the cluster's state, and the front end that is built in.
#pragma once

#include <functional>
#include <string>
#include <utility>

#include "coordinator/cluster/cluster_metrics.h"
#include "coordinator/cluster/keeper.h"
#include "coordinator/cluster/membership.h"
#include "coordinator/cluster/options.h"
#include "frontend/front_end.h"

namespace conclave::coordinator {

// Clients talk to its front end, and workers to its keeper. Used on the event loop only.
class Core final : private frontend::ClusterStatus {
 public:
  // All arguments must outlive the core.
  Core(const CoordinatorOptions& options, const frontend::ServedModel& model, net::EventLoop& loop);

  frontend::FrontEnd& front_end() { return front_end_; }
  ClusterKeeper& keeper() { return keeper_; }

 private:
  absl::Status Health() const override { return keeper_.Health(); }
  absl::Status Admission() const override { return keeper_.Admission(); }
  void WatchHealth(std::function<void()> listener) override {
    keeper_.set_health_listener(std::move(listener));
  }
  v1::Cluster Describe() const override { return membership_.Describe(); }
  std::string ScrapeMetrics(const v1::Cluster& cluster) override {
    return metrics_.Scrape(cluster, frontend::Clock::now());
  }
  std::string ScrapeExpertMetrics() override { return metrics_.ScrapeExperts(); }

  Membership membership_;
  frontend::FrontEnd front_end_;
  ClusterMetrics metrics_;
  ClusterKeeper keeper_;
};

}  // namespace conclave::coordinator
