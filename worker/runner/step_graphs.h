// Replays the layers of small steps as CUDA graphs, which would otherwise spend their time
// launching kernels.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "worker/backend/backend.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/plan/step_plan.h"

namespace conclave::worker {

// A recording has a fixed number of rows, so a step is padded to one of a few sizes. Recording and
// replaying are collective, and every choice here follows from the group's headers alone.
// Recordings hold one epoch's exchange and expert tables, so this must be destroyed before either.
class StepGraphs {
 public:
  StepGraphs(Backend& backend, ExpertExchange& exchange, int max_step_tokens)
      : backend_(backend), exchange_(exchange), max_step_tokens_(max_step_tokens) {}

  ExpertExchange& exchange() const { return exchange_; }

  // Begins the exchange's step. Returns the number of rows that every rank must pad to, or 0 if the
  // step is not to be replayed.
  int BeginStep(std::span<const StepHeader> headers);

  // Queues what `queue_layers` does, which must be the same whenever `pass` has this padded size.
  absl::Status Queue(Pass pass, const std::function<absl::Status()>& queue_layers);
  // Whether that takes a single launch in this step, and so returns long before the device is done.
  bool Replays(Pass pass) const;

 private:
  Backend& backend_;
  ExpertExchange& exchange_;
  const int max_step_tokens_;
  int padded_rows_ = 0;
  std::vector<StepHeader> padded_headers_;
  // Null for a size that has been seen just once.
  std::map<std::pair<Pass, int>, std::function<void()>> replays_;
};

}  // namespace conclave::worker
