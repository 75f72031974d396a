// Replays the layers and the head of small steps as CUDA graphs, which would otherwise spend their
// time launching kernels.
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
// replaying the layers are collective, and follow from the group's headers alone. The head has
// recordings of its own, by the rank's number of draws, which in a prompt's step is far smaller.
// Recordings hold one epoch's exchange and expert tables, so this must be destroyed before either.
class StepGraphs {
 public:
  StepGraphs(Backend& backend, ExpertExchange& exchange, int max_step_tokens)
      : backend_(backend), exchange_(exchange), max_step_tokens_(max_step_tokens) {}

  ExpertExchange& exchange() const { return exchange_; }

  // Begins the exchange's step. Returns the number of rows that every rank must pad to, or 0 if the
  // step is not to be replayed.
  int BeginStep(std::span<const StepHeader> headers);

  // Whether the exchange would wait for the device in such a step. BeginStep must follow.
  bool WaitsForDevice(std::span<const StepHeader> headers) {
    return BeginStep(headers) == 0 && exchange_.waits_for_device();
  }

  // Queues what `queue_layers` does, which must be the same whenever `pass` has this padded size.
  absl::Status Queue(Pass pass, const std::function<absl::Status()>& queue_layers);

  // The number of draws to pad to, or 0 if so many are not to be replayed.
  int PadDraws(int draws) const;
  // As Queue, for a number that PadDraws gave. `kind` tells apart heads that queue different work.
  absl::Status QueueHead(int kind, int padded_draws, const std::function<void()>& queue_head);

 private:
  // By kind and size. Null for one that has been seen just once.
  using Replays = std::map<std::pair<int, int>, std::function<void()>>;

  absl::Status Replay(Replays& replays, Replays::key_type key,
                      const std::function<absl::Status()>& queue_work);

  Backend& backend_;
  ExpertExchange& exchange_;
  const int max_step_tokens_;
  int padded_rows_ = 0;
  std::vector<StepHeader> padded_headers_;
  Replays layers_;
  Replays heads_;
};

}  // namespace conclave::worker
