// Carries rows to the ranks that hold their experts, and the experts' outputs back: expert
// parallelism's dispatch and combine.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/device.h"
#include "kernels/scratch_stack.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/placement.h"

namespace conclave::worker {

// The most that an exchange has to carry.
struct ExchangeLimits {
  int group_size = 0;
  int max_rows = 0;  // from one rank in one step
  int per_row = 0;
  int width = 0;
};

// Between GPUs, steps of up to so many rows a rank are padded whenever the flags allow it.
inline constexpr int kSmallStepRows = 256;

// A rank's experts take at most so many rows' assignments at once, and any more in further slices.
// Even routing brings a rank as many as it has itself, so one slice bears twice its share. The host
// does not see a padded step's routing, so there it has to bear the worst.
constexpr int64_t RowsInASlice(int group_size, int64_t max_rows) {
  constexpr int kMostRanksInASlice = 32;
  return std::max(
      std::min(group_size, 2) * max_rows,
      std::min(group_size, kMostRanksInASlice) * std::min<int64_t>(max_rows, kSmallStepRows));
}

struct ExchangeSetup {
  Communicator& communicator;
  Placement placement;
  ExchangeLimits limits;
  // The deadline of waits that do not go through the communicator.
  std::chrono::milliseconds timeout{};
};

// One MoE layer of one pass, on this rank. All pointers address device memory.
struct MoeCall {
  kernels::Device& device;
  // What the exchange takes from this lasts until the layer is done.
  kernels::ScratchStack& scratch;
  int layer = 0;
  int experts = 0;
  // These two stay unchanged until the layer is done.
  kernels::Rows rows;
  kernels::Routing routing;
  int32_t* offsets = nullptr;  // for ExpertGroups::offsets, where the rank's statistics read them
};

// The rows, from any rank, that this rank's experts must compute.
struct GroupedRows {
  kernels::Rows rows;
  kernels::ExpertGroups groups;
  int64_t max_slots = 0;  // the real count is in the groups, on the device
  bool is_last = true;    // of the layer's slices
};

// In every MoE layer each rank of the group calls Dispatch, and then Receive and Combine for each
// slice, even with no rows. How rows are grouped, and where outputs are weighed and summed, is the
// exchange's own affair.
//
// The scratch is sized with MakeDryExchange, so `max_slots` may not exceed RowsInASlice times
// `per_row`, and an exchange may take two int32 for each of those. It must own
// any other memory.
class ExpertExchange {
 public:
  virtual ~ExpertExchange() = default;

  // For an exchange with a network of its own. Every rank connects, after its communicator has,
  // with what the group's first rank gave.
  virtual std::string rendezvous() const { return {}; }
  virtual absl::Status Connect(const std::string& /*leader_rendezvous*/) { return {}; }

  // Takes the group's agreement, which must stay valid while the step is queued. The device may
  // still be running the step before.
  virtual void BeginStep(std::span<const StepHeader> headers) = 0;
  // Whether the calls of this step read device memory on the host, and so cannot be recorded. It is
  // the same on every rank.
  virtual bool waits_for_device() const = 0;

  // Sends the rows on their way. What is queued before Receive runs while they travel.
  virtual absl::Status Dispatch(const MoeCall& call) = 0;
  virtual absl::StatusOr<GroupedRows> Receive(const MoeCall& call) = 0;
  // `outputs` has a row for each slot of what Receive gave. With the last slice, for each of the
  // call's rows, sums += scale * the weighted sum of its experts' outputs.
  virtual absl::Status Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                               kernels::Rows sums) = 0;

  // Called once the device has finished the step without an error. If this fails, what arrived from
  // the other ranks cannot be trusted, and the step must not be committed.
  virtual absl::Status ConfirmStep() { return {}; }

  // The epoch is over: ends every wait for a peer, the device's too. This alone may be called from
  // any thread, and it does not block.
  virtual void Cancel() {}
  // Cancels, and waits until the device has run what was queued. Recordings of the exchange must be
  // destroyed after this, and before the exchange.
  virtual void Drain() {}
};

}  // namespace conclave::worker
