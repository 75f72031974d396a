// The exchanges that only carry rows, and leave grouping and summing to the device.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {

// Input rows with their choices of experts: [rows.count, per_row], some of which may be kElsewhere.
struct RoutedRows {
  kernels::Rows rows;
  const int32_t* experts = nullptr;
  int per_row = 0;
};

// The output of assignment a is row slots[a], unless that is kElsewhere.
struct ExpertOutputs {
  kernels::Rows rows;
  const int32_t* slots = nullptr;
};

// The four calls come in order. What a Finish returns is valid until the next call of its Begin,
// and what a Begin is given stays unchanged until the layer is done.
class RowExchange : public ExpertExchange {
 public:
  absl::Status Dispatch(const MoeCall& call) final;
  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) override;
  absl::Status Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                       kernels::Rows sums) override;

  virtual absl::Status BeginDispatch(int layer, const RoutedRows& own) = 0;
  // The rows, from any rank, that this rank's experts must compute.
  virtual absl::StatusOr<RoutedRows> FinishDispatch() = 0;

  // Takes the outputs for the rows that FinishDispatch gave.
  virtual absl::Status BeginCombine(const ExpertOutputs& computed) = 0;
  // The outputs for the assignments that BeginDispatch was given.
  virtual absl::StatusOr<ExpertOutputs> FinishCombine() = 0;

 protected:
  // Both arrays have room for all the assignments that arrived.
  GroupedRows Group(const MoeCall& call, const RoutedRows& arrived, int32_t* source_rows,
                    int32_t* slots);

 private:
  const int32_t* slots_ = nullptr;  // of the rows that Receive gave last
};

// For a rank that holds every expert. It copies nothing.
std::unique_ptr<RowExchange> MakeLocalExchange();

// For devices whose memory is host memory. Outputs come back one by one, so that their sum does not
// depend on the placement. `communicator` must outlive the exchange, and `max_rows` is that of
// ExchangeLimits.
std::unique_ptr<RowExchange> MakeHostExchange(Communicator& communicator, Placement placement,
                                              int max_rows = std::numeric_limits<int>::max());

// For a dry run: each of `group_size` ranks sends this one as many rows as it has itself, and it
// takes one slice of them.
std::unique_ptr<RowExchange> MakeDryExchange(int group_size);

}  // namespace conclave::worker
