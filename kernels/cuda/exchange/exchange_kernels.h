// The kernels that pack and unpack what the ranks of a group send each other in an MoE layer.
//
// A row travels as a record: its experts, their weights, and its values. What comes back are plain
// rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/block_float8.h"
#include "kernels/operands.h"

struct CUstream_st;

namespace conclave::kernels::cuda {

// Of the rows that the exchange is given, and of the outputs that it returns.
inline constexpr Encoding kGpuActivationType = Encoding::kBfloat16;

struct RecordFormat {
  int per_row = 0;
  int width = 0;
  // In place of bfloat16: FP8, with a float32 scale for each kScaleBlock channels. The width must
  // then be a multiple of that.
  bool is_float8 = false;

  constexpr size_t weights_offset() const { return per_row * sizeof(int32_t); }
  constexpr size_t scales_offset() const { return weights_offset() + per_row * sizeof(float); }
  constexpr size_t values_offset() const {
    const size_t scales = is_float8 ? width / kScaleBlock : 0;
    return RoundUp<size_t>(scales_offset() + scales * sizeof(float), 16);
  }
  constexpr size_t bytes() const {
    return values_offset() + RoundUp<size_t>(width * (is_float8 ? size_t{1} : size_t{2}), 16);
  }
};

// `count` records, end to end.
struct Records {
  std::byte* data = nullptr;
  int count = 0;
  RecordFormat format;

  constexpr std::byte* at(int index) const { return data + index * format.bytes(); }
  constexpr Records slice(int first, int length) const { return {at(first), length, format}; }
};

// Who holds a layer's experts.
struct ExpertOwners {
  const int32_t* ranks = nullptr;  // [experts]
  const int32_t* held = nullptr;   // [held_count]: those of `rank`, in ascending order
  int experts = 0;
  int held_count = 0;
  int rank = 0;
  int group_size = 0;
};

// What one rank sends another: records, and the assignments in them that the other computes.
struct DispatchCounts {
  int32_t records = 0;
  int32_t slots = 0;
};

// Where a rank's rows go if each is sent only to the ranks that need it. Both orders are by rank,
// and then the assignments' own. One that has no place in them gets kElsewhere.
struct DispatchPlan {
  int32_t* records = nullptr;  // [assignments]: a record for the first that a row has on each rank
  int32_t* slots = nullptr;    // [assignments]: a place for every one
  DispatchCounts* totals = nullptr;  // [ranks]
};

void PlanDispatch(CUstream_st* stream, ExpertOwners owners, int rows, Routing routing,
                  DispatchPlan plan);

// Writes each row to the records that `places` names, which are those of a DispatchPlan.
void PackPlannedRecords(CUstream_st* stream, Rows rows, Routing routing, const int32_t* places,
                        Records out);
// Writes row i to record i. Any further records choose no expert.
void PackRecords(CUstream_st* stream, Rows rows, Routing routing, Records out);

// Records that have reached a rank, and how its experts take them.
struct Arrivals {
  Records records;
  Rows rows;  // one for each record; those that no expert here needs are not written
  ExpertGroups groups;
  int max_slots = 0;
  // [assignments]: for each that has a slot, how many before it have one.
  int32_t* ordinals = nullptr;
  // If not null, the groups' offsets are also added to these.
  int32_t* total_offsets = nullptr;
};

// Fills the rows, and groups them as Device::GroupByExpert does. Whatever the records hold, the
// result names only this rank's experts and stays within `max_slots`: after an aborted exchange the
// kernels behind it still run, on stale bytes.
void UnpackRecords(CUstream_st* stream, ExpertOwners owners, const Arrivals& arrivals);

enum class Returns : uint8_t {
  kSumOfEachRecord,  // the weighted sum of its outputs, or zeros
  kEachAssignment,   // its output, or zeros
  kEachSlot,         // the outputs alone, in the order of their assignments
};

// `outputs` has a row for each slot. `out` may be the arrivals' rows.
void PackReturns(CUstream_st* stream, const Arrivals& arrivals, Rows outputs, Returns returns,
                 Rows out);

}  // namespace conclave::kernels::cuda
