// All that a front end knows of the cluster behind it. Both interfaces are used on the event loop.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <absl/status/status.h>

#include "conclave/control/control.pb.h"
#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

// The ranks that requests can be given to, numbered from 0.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual int rank_count() const = 0;
  virtual int GroupIndex(int rank) const = 0;
  // Whether the rank is in its group's latest epoch, which may not be ready yet.
  virtual bool IsMember(int rank) const = 0;
  // Whether it is a member of a group that is ready.
  virtual bool CanRun(int rank) const = 0;
  // Whether, besides, neither it nor that group is draining.
  virtual bool TakesRequests(int rank) const = 0;

  // The longest context that a request may have.
  virtual int max_model_len() const = 0;
  // For the rest, the rank must have loaded the model.
  virtual int64_t cache_tokens(int rank) const = 0;
  virtual int max_sequences(int rank) const = 0;
  virtual int max_step_tokens(int rank) const = 0;
  virtual void Send(int rank, control::CoordinatorMessage message) const = 0;
};

// The state of the whole, for probes, /cluster and /metrics.
class ClusterStatus {
 public:
  virtual ~ClusterStatus() = default;

  // OK when requests can be served, and otherwise why not.
  virtual absl::Status Health() const = 0;
  // The same, but a request that comes during a recovery may wait for it.
  virtual absl::Status Admission() const = 0;
  // `listener` is called after anything that may have changed Health().
  virtual void WatchHealth(std::function<void()> listener) = 0;

  virtual v1::Cluster Describe() const = 0;
  // Both are in Prometheus's text format.
  virtual std::string ScrapeMetrics(const v1::Cluster& cluster) = 0;
  virtual std::string ScrapeExpertMetrics() = 0;
};

}  // namespace conclave::frontend
