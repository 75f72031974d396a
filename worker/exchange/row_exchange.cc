#include "worker/exchange/row_exchange.h"

#include <utility>

#include "base/status.h"

namespace conclave::worker {
namespace {

class LocalExchange final : public RowExchange {
 public:
  explicit LocalExchange(int senders) : senders_(senders) {}

  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int /*layer*/, const RoutedRows& own) override {
    dispatched_ = own;
    const int rows = own.rows.count;
    // More assignments than can be indexed are left for the scratch to refuse.
    const bool fits = std::in_range<int>(int64_t{rows} * senders_ * own.per_row);
    dispatched_.rows.count =
        fits ? static_cast<int>(RowsInASlice(senders_, rows)) : rows * senders_;
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override { return dispatched_; }

  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    computed_ = computed;
    return absl::OkStatus();
  }
  absl::StatusOr<ExpertOutputs> FinishCombine() override { return computed_; }

 private:
  const int senders_;  // 1, but in a dry run
  RoutedRows dispatched_;
  ExpertOutputs computed_;
};

}  // namespace

absl::Status RowExchange::Dispatch(const MoeCall& call) {
  const kernels::Routing& routing = call.routing;
  return BeginDispatch(call.layer, {call.rows, routing.experts, routing.per_row});
}

absl::StatusOr<GroupedRows> RowExchange::Receive(const MoeCall& call) {
  ASSIGN_OR_RETURN(const RoutedRows arrived, FinishDispatch());
  const int64_t assignments = int64_t{arrived.rows.count} * arrived.per_row;
  int32_t* const source_rows = call.scratch.Take<int32_t>("the row of each slot", assignments);
  return Group(call, arrived, source_rows,
               call.scratch.Take<int32_t>("the slot of each assignment", assignments));
}

GroupedRows RowExchange::Group(const MoeCall& call, const RoutedRows& arrived, int32_t* source_rows,
                               int32_t* slots) {
  const kernels::ExpertGroups groups = {
      .experts = call.experts, .offsets = call.offsets, .source_rows = source_rows, .slots = slots};
  call.device.GroupByExpert(arrived.experts, arrived.rows.count, arrived.per_row, groups);
  slots_ = slots;
  return {arrived.rows, groups, int64_t{arrived.rows.count} * arrived.per_row};
}

absl::Status RowExchange::Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                                  kernels::Rows sums) {
  RETURN_IF_ERROR(BeginCombine({outputs, slots_}));
  ASSIGN_OR_RETURN(const ExpertOutputs returned, FinishCombine());
  call.device.CombineExperts(returned.rows, returned.slots, call.routing, scale, sums);
  return absl::OkStatus();
}

std::unique_ptr<RowExchange> MakeLocalExchange() { return std::make_unique<LocalExchange>(1); }

std::unique_ptr<RowExchange> MakeDryExchange(int group_size) {
  return std::make_unique<LocalExchange>(group_size);
}

}  // namespace conclave::worker
