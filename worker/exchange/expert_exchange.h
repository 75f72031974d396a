// Carries rows to the ranks that hold their experts, and the experts' outputs back.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/operands.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/placement.h"

namespace conclave::worker {

// Input rows with their choices of experts: [rows.count, per_row], some of which may be kElsewhere.
struct RoutedRows {
  kernels::Rows rows;
  const int32_t* experts = nullptr;
  int per_row = 0;
  const float* weights = nullptr;  // of the choices; only an exchange that sums outputs reads them
  int absent_rows = 0;             // of the group's step, that did not come here, if that is known
};

// The output of assignment a is row slots[a], unless that is kElsewhere.
struct ExpertOutputs {
  kernels::Rows rows;
  const int32_t* slots = nullptr;
  // If not null, these take the place of the routing's weights, which have been applied already.
  float* weights = nullptr;
};

// The most that an exchange has to carry.
struct ExchangeLimits {
  int group_size = 0;
  int max_rows = 0;  // from one rank in one step
  int per_row = 0;
  int width = 0;
};

struct ExchangeSetup {
  Communicator& communicator;
  Placement placement;
  ExchangeLimits limits;
  // The deadline of waits that do not go through the communicator.
  std::chrono::milliseconds timeout{};
};

// In every MoE layer each rank of the group makes the four calls in order, even with no rows. All
// pointers address device memory. What a Finish returns is valid until the next call of its Begin,
// and what a Begin is given must stay unchanged until the layer is done.
class ExpertExchange {
 public:
  virtual ~ExpertExchange() = default;

  // For an exchange with a network of its own. Every rank connects, after its communicator has,
  // with what the group's first rank gave.
  virtual std::string rendezvous() const { return {}; }
  virtual absl::Status Connect(const std::string& /*leader_rendezvous*/) { return {}; }

  // Takes the group's agreement, which must stay valid throughout the step.
  virtual void BeginStep(std::span<const StepHeader> headers) = 0;
  // Whether the calls of this step read device memory on the host, and so cannot be recorded. It is
  // the same on every rank.
  virtual bool waits_for_device() const = 0;

  virtual absl::Status BeginDispatch(int layer, const RoutedRows& own) = 0;
  // The rows, from any rank, that this rank's experts must compute.
  virtual absl::StatusOr<RoutedRows> FinishDispatch() = 0;

  // Takes the outputs for the rows that FinishDispatch gave.
  virtual absl::Status BeginCombine(const ExpertOutputs& computed) = 0;
  // The outputs for the assignments that BeginDispatch was given.
  virtual absl::StatusOr<ExpertOutputs> FinishCombine() = 0;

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

// For a rank that holds every expert. It copies nothing.
std::unique_ptr<ExpertExchange> MakeLocalExchange();

// For devices whose memory is host memory. Outputs come back one by one, so that their sum does not
// depend on the placement. `communicator` must outlive the exchange.
std::unique_ptr<ExpertExchange> MakeHostExchange(Communicator& communicator, Placement placement);

}  // namespace conclave::worker
