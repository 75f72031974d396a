// The exchanges that only carry rows, and leave grouping and summing to the device.
#pragma once

#include <cstdint>
#include <memory>

#include "worker/exchange/expert_exchange.h"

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

// The four calls come in order. What a Finish returns is valid until the next call of its Begin,
// and what a Begin is given stays unchanged until the layer is done.
class RowExchange : public ExpertExchange {
 public:
  absl::Status Dispatch(const MoeCall& call) final;
  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) final;
  absl::Status Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                       kernels::Rows sums) final;

  virtual absl::Status BeginDispatch(int layer, const RoutedRows& own) = 0;
  // The rows, from any rank, that this rank's experts must compute.
  virtual absl::StatusOr<RoutedRows> FinishDispatch() = 0;

  // Takes the outputs for the rows that FinishDispatch gave.
  virtual absl::Status BeginCombine(const ExpertOutputs& computed) = 0;
  // The outputs for the assignments that BeginDispatch was given.
  virtual absl::StatusOr<ExpertOutputs> FinishCombine() = 0;

 private:
  const int32_t* slots_ = nullptr;  // of the rows that Receive gave last
};

// For a rank that holds every expert. It copies nothing.
std::unique_ptr<RowExchange> MakeLocalExchange();

// For devices whose memory is host memory. Outputs come back one by one, so that their sum does not
// depend on the placement. `communicator` must outlive the exchange.
std::unique_ptr<RowExchange> MakeHostExchange(Communicator& communicator, Placement placement);

// For a dry run: each of `group_size` ranks sends this one as many rows as it has itself.
std::unique_ptr<RowExchange> MakeDryExchange(int group_size);

}  // namespace conclave::worker
