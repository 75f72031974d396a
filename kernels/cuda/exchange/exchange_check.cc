#include "kernels/cuda/exchange/exchange_check.h"

#include <algorithm>
#include <vector>

#include "base/status.h"
#include "kernels/cuda/exchange/exchange_kernels.h"

namespace conclave::kernels::cuda {
namespace {

// More rows than the planning kernel takes at once.
constexpr int kRows = 140;
constexpr int kWidth = 9;
constexpr int kPerRow = 2;
constexpr int kAssignments = kRows * kPerRow;
constexpr int kValues = kRows * kWidth;
constexpr int kRanks = 2;
constexpr int kExperts = 5;
constexpr size_t kMessageBytes = kMessageHeaderBytes + kRows * RecordBytes(kPerRow, kWidth);

// Everything in one allocation, so that one upload sets it all. The rank is 0, and the returns of
// rank 1, to which nothing is sent, stay zero.
struct Memory {
  alignas(16) std::byte messages[kRanks * kMessageBytes];
  int32_t owners[kExperts] = {0, 1, 0, 1, 1};
  float values[kValues];
  int32_t experts[kAssignments];
  float weights[kAssignments];
  DispatchCounts places[kRanks * kRows];
  DispatchCounts totals[kRanks];
  float arrived_values[kValues];
  int32_t arrived_experts[kAssignments];
  float arrived_weights[kAssignments];
  int32_t return_rows[kRows];
  int32_t slots[kAssignments];
  float returns[kRanks * kAssignments * kWidth];
  int32_t returned_slots[kAssignments];
};

// Small whole numbers, which bfloat16 and sums keep exactly. Every expert returns its input.
void Fill(Memory& host) {
  for (int index = 0; index < kValues; ++index)
    host.values[index] = static_cast<float>(index % 251);
  int record = 0;
  std::ranges::fill(host.slots, kElsewhere);
  for (int row = 0; row < kRows; ++row) {
    bool sent = false;
    for (int choice = 0; choice < kPerRow; ++choice) {
      const int index = row * kPerRow + choice;
      host.experts[index] = (row + 2 * choice) % kExperts;
      host.weights[index] = static_cast<float>(1 + index % 3);
      if (host.owners[host.experts[index]] != 0) continue;
      host.slots[record * kPerRow + choice] = record;
      sent = true;
    }
    if (sent) ++record;
  }
}

void QueueRoundTrip(CUstream_st* stream, bool sums_outputs, Memory* on_device) {
  const ExchangeLayout layout{.owners = on_device->owners,
                              .experts = kExperts,
                              .per_row = kPerRow,
                              .width = kWidth,
                              .group_size = kRanks,
                              .sums_outputs = sums_outputs,
                              .message_stride = kMessageBytes,
                              .values_offset = ValuesOffset(kPerRow),
                              .record_bytes = RecordBytes(kPerRow, kWidth)};
  const DispatchPlan plan{on_device->places, on_device->totals};
  const Arrivals arrivals{{on_device->arrived_values, kRows, kWidth},
                          on_device->arrived_experts,
                          on_device->arrived_weights,
                          on_device->return_rows};
  const RankRanges returns{{0, kAssignments, 2 * kAssignments}};
  PackDispatch(stream, layout, {on_device->values, kRows, kWidth}, on_device->experts,
               on_device->weights, plan, on_device->messages);
  UnpackDispatch(stream, layout, on_device->messages, {{0, kRows, kRows}}, returns, arrivals);
  PackReturns(stream, layout, arrivals, arrivals.rows, on_device->slots, on_device->returns);
  LocateReturns(stream, layout, kRows, on_device->experts, plan, returns,
                on_device->returned_slots);
}

bool CameBack(const Memory& host, bool sums_outputs, int row, int column) {
  float found = 0;
  float expected = 0;
  for (int index = row * kPerRow; index < (row + 1) * kPerRow; ++index) {
    const float weight = host.weights[index];
    if (host.owners[host.experts[index]] == 0)
      expected += weight * host.values[row * kWidth + column];
    const int32_t slot = host.returned_slots[index];
    if (slot == kElsewhere) continue;
    if (slot < 0 || slot >= kRanks * kAssignments) return false;
    found += (sums_outputs ? 1 : weight) * host.returns[slot * kWidth + column];
  }
  return found == expected;
}

}  // namespace

absl::Status CheckExchangeKernels(CudaDevice& device) {
  ASSIGN_OR_RETURN(const DeviceMemory memory,
                   device.Allocate(sizeof(Memory), Device::Usage::kFilledAtOnce));
  for (const bool sums_outputs : {false, true}) {
    std::vector<Memory> host(1);
    Fill(host.front());
    device.Upload(std::as_bytes(std::span(host)), memory.get());
    QueueRoundTrip(device.stream(), sums_outputs, reinterpret_cast<Memory*>(memory.get()));
    device.Download(memory.get(), std::as_writable_bytes(std::span(host)));
    RETURN_IF_ERROR(WithContext(device.Synchronize(), "the exchange's kernels"));
    for (int index = 0; index < kValues; ++index) {
      if (CameBack(host.front(), sums_outputs, index / kWidth, index % kWidth)) continue;
      return Internal(
          "the exchange's kernels (PackDispatch, UnpackDispatch, PackReturns, LocateReturns) "
          "differ "
          "from the CPU in row {}",
          index / kWidth);
    }
  }
  return absl::OkStatus();
}

}  // namespace conclave::kernels::cuda
