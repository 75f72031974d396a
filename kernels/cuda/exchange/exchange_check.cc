#include "kernels/cuda/exchange/exchange_check.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/narrow_float.h"
#include "base/status.h"
#include "kernels/cuda/exchange/exchange_kernels.h"

namespace conclave::kernels::cuda {
namespace {

// Enough assignments for several warps to sort.
constexpr int kRows = 70;
constexpr int kPerRow = 2;
constexpr int kAssignments = kRows * kPerRow;
constexpr int kMostWidth = 2 * kScaleBlock;
constexpr int kRanks = 2;
constexpr int kExperts = 5;
constexpr size_t kMostRowBytes = kMostWidth * sizeof(uint16_t);
constexpr size_t kMostRecordBytes = RecordFormat{kPerRow, kMostWidth}.bytes();

struct Trial {
  bool planned = false;
  Returns returns = Returns::kSumOfEachRecord;
  int width = 0;
  bool float8 = false;
};

// Everything in one allocation, so that one upload sets it all. The rank is 0, so its records come
// first, and it sends them to itself.
struct Memory {
  alignas(16) std::byte rows[kRows * kMostRowBytes];
  alignas(16) std::byte records[kAssignments * kMostRecordBytes];
  alignas(16) std::byte arrived[kRows * kMostRowBytes];
  alignas(16) std::byte outputs[kAssignments * kMostRowBytes];
  alignas(16) std::byte returns[kAssignments * kMostRowBytes];
  int32_t owners[kExperts] = {0, 1, 0, 1, 1};
  int32_t held[2] = {0, 2};
  int32_t experts[kAssignments];
  float weights[kAssignments];
  int32_t planned_records[kAssignments];
  int32_t planned_slots[kAssignments];
  DispatchCounts totals[kRanks];
  int32_t offsets[kExperts + 1];
  int32_t source_rows[kAssignments];
  int32_t slots[kAssignments];
  int32_t ordinals[kAssignments];

  bool IsHere(int assignment) const { return owners[experts[assignment]] == 0; }
};

// Up to 7 times a power of two, which differs between blocks. FP8, bfloat16 and the weighted sums
// all keep these exactly.
float ValueAt(int row, int column) {
  return static_cast<float>((row + column) % 15 - 7) *
         static_cast<float>(1 << column / kScaleBlock);
}

float OutputAt(int slot, int column) { return static_cast<float>((3 * slot + column) % 41); }

void Write(Rows rows, float (*value_at)(int, int)) {
  for (int index = 0; index < rows.count * rows.width; ++index) {
    const uint16_t bits = FloatToBfloat16(value_at(index / rows.width, index % rows.width));
    std::memcpy(rows.at(index), &bits, sizeof(bits));
  }
}

float Read(Rows rows, int row, int column) {
  uint16_t bits = 0;
  std::memcpy(&bits, rows.slice(row, 1).at(column), sizeof(bits));
  return Bfloat16ToFloat(bits);
}

class RoundTrip {
 public:
  explicit RoundTrip(const Trial& trial) : trial_(trial), memory_(1) {
    Memory& host = memory_.front();
    Write(RowsAt(host.rows, kRows), ValueAt);
    Write(RowsAt(host.outputs, kAssignments), OutputAt);
    for (int row = 0; row < kRows; ++row) {
      bool needed = false;
      for (int choice = 0; choice < kPerRow; ++choice) {
        const int index = row * kPerRow + choice;
        host.experts[index] = (row + 2 * choice) % kExperts;
        host.weights[index] = static_cast<float>(1 + index % 3);
        needed |= host.IsHere(index);
        slot_count_ += host.IsHere(index) ? 1 : 0;
      }
      if (needed || !trial.planned) sent_rows_.push_back(row);
    }
  }

  absl::StatusOr<bool> Passes(CudaDevice& device, std::byte* on_device) {
    device.Upload(std::as_bytes(std::span(memory_)), on_device);
    Queue(device.stream(), reinterpret_cast<Memory*>(on_device));
    device.Download(on_device, std::as_writable_bytes(std::span(memory_)));
    RETURN_IF_ERROR(device.Synchronize());
    Memory& host = memory_.front();
    if (trial_.planned &&
        (host.totals[0].records != record_count() || host.totals[0].slots != slot_count_)) {
      return false;
    }
    for (int record = 0; record < record_count(); ++record) {
      if (!IsGrouped(host, record) || !CameBack(host, record)) return false;
    }
    return host.offsets[kExperts] == slot_count_;
  }

 private:
  int record_count() const { return static_cast<int>(sent_rows_.size()); }
  Rows RowsAt(std::byte* data, int count) const {
    return {data, count, trial_.width, kGpuActivationType};
  }

  void Queue(CUstream_st* stream, Memory* at) const {
    const ExpertOwners owners{at->owners, at->held, kExperts, 2, /*rank=*/0, kRanks};
    const Routing routing{at->experts, at->weights, kPerRow};
    const Records records{at->records, record_count(), {kPerRow, trial_.width, trial_.float8}};
    if (trial_.planned) {
      PlanDispatch(stream, owners, kRows, routing,
                   {at->planned_records, at->planned_slots, at->totals});
      PackPlannedRecords(stream, RowsAt(at->rows, kRows), routing, at->planned_records, records);
    } else {
      PackRecords(stream, RowsAt(at->rows, kRows), routing, records);
    }
    const Arrivals arrivals{records,
                            RowsAt(at->arrived, record_count()),
                            {kExperts, at->offsets, at->source_rows, at->slots},
                            slot_count_,
                            at->ordinals};
    UnpackRecords(stream, owners, arrivals);
    PackReturns(stream, arrivals, RowsAt(at->outputs, slot_count_), trial_.returns,
                RowsAt(at->returns, kAssignments));
  }

  // Whether each assignment has a slot of its expert, which leads to the row's values.
  bool IsGrouped(Memory& host, int record) const {
    const int row = sent_rows_[record];
    for (int choice = 0; choice < kPerRow; ++choice) {
      const int32_t slot = host.slots[record * kPerRow + choice];
      const int32_t expert = host.experts[row * kPerRow + choice];
      if (!host.IsHere(row * kPerRow + choice)) {
        if (slot != kElsewhere) return false;
        continue;
      }
      if (slot < std::max(0, host.offsets[expert]) ||
          slot >= std::min(slot_count_, host.offsets[expert + 1]) ||
          host.source_rows[slot] != record) {
        return false;
      }
      for (int column = 0; column < trial_.width; ++column) {
        if (Read(RowsAt(host.arrived, kRows), record, column) != ValueAt(row, column)) return false;
      }
    }
    return true;
  }

  // Whether the returns, weighed where the plan or the padding puts them, are the outputs' sum.
  bool CameBack(Memory& host, int record) const {
    const Rows returns = RowsAt(host.returns, kAssignments);
    const bool summed = trial_.returns == Returns::kSumOfEachRecord;
    for (int column = 0; column < trial_.width; ++column) {
      float expected = 0;
      float found = summed ? Read(returns, record, column) : 0;
      for (int choice = 0; choice < kPerRow; ++choice) {
        const int index = sent_rows_[record] * kPerRow + choice;
        const int32_t slot = host.slots[record * kPerRow + choice];
        if (slot != kElsewhere) expected += host.weights[index] * OutputAt(slot, column);
        if (summed || (trial_.planned && slot == kElsewhere)) continue;
        const int32_t place = trial_.planned ? host.planned_slots[index] : index;
        if (place < 0 || place >= kAssignments) return false;
        found += host.weights[index] * Read(returns, place, column);
      }
      if (found != expected) return false;
    }
    return true;
  }

  const Trial trial_;
  std::vector<Memory> memory_;
  std::vector<int> sent_rows_;
  int slot_count_ = 0;
};

}  // namespace

absl::Status CheckExchangeKernels(CudaDevice& device) {
  constexpr Trial kTrials[] = {{false, Returns::kSumOfEachRecord, kMostWidth, /*float8=*/true},
                               {false, Returns::kEachAssignment, 9},
                               {true, Returns::kSumOfEachRecord, 9},
                               {true, Returns::kEachSlot, 24}};
  ASSIGN_OR_RETURN(const DeviceMemory memory,
                   device.Allocate(sizeof(Memory), Device::Usage::kFilledAtOnce));
  for (const Trial& trial : kTrials) {
    const absl::StatusOr<bool> passes = RoundTrip(trial).Passes(device, memory.get());
    RETURN_IF_ERROR(WithContext(passes.status(), "the exchange's kernels"));
    if (*passes) continue;
    return Internal("the exchange's kernels differ from the CPU on {} rows of {} {} values",
                    trial.planned ? "planned" : "padded", trial.width,
                    trial.float8 ? "FP8" : "bfloat16");
  }
  return absl::OkStatus();
}

}  // namespace conclave::kernels::cuda
