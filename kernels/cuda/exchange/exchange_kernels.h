// The kernels that pack and unpack what the ranks of a group send each other in an MoE layer.
//
// A dispatch message is a header with the number of records, then a record for each row that the
// peer needs. A record holds the row's first return, its experts and their weights, and its values
// in bfloat16, since the multiplies round their input at least as coarsely.
//
// What comes back is float32 rows: one for each record if outputs are summed, and else one for each
// assignment that the peer computed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/operands.h"

struct CUstream_st;

namespace conclave::kernels::cuda {

inline constexpr int kMaxGroupSize = 256;
inline constexpr size_t kMessageHeaderBytes = 16;

// Rank r has the rows first[r]..first[r + 1]. It is passed by value, so that a step which depends
// on it needs no upload.
struct RankRanges {
  int32_t first[kMaxGroupSize + 1] = {};
};

struct DispatchCounts {
  int32_t records = 0;
  int32_t returns = 0;
};

// What is the same for all these kernels in a layer.
struct ExchangeLayout {
  const int32_t* owners = nullptr;  // [experts]
  int experts = 0;
  int per_row = 0;
  int width = 0;
  int rank = 0;
  int group_size = 0;
  bool sums_outputs = false;
  size_t message_stride = 0;  // from one rank's message to the next
  size_t values_offset = 0;   // within a record
  size_t record_bytes = 0;
};

constexpr size_t ValuesOffset(int per_row) { return RoundUp<size_t>(4 + 8 * per_row, 16); }
constexpr size_t RecordBytes(int per_row, int width) {
  return ValuesOffset(per_row) + RoundUp<size_t>(2 * width, 16);
}

// Where this rank's rows go.
struct DispatchPlan {
  DispatchCounts* places = nullptr;  // [ranks, rows]: a row's record, or -1, and its first return
  DispatchCounts* totals = nullptr;  // [ranks]
};

// The rows that reached this rank, in order of their ranks.
struct Arrivals {
  Rows rows;
  int32_t* experts = nullptr;      // [rows, per_row]
  float* weights = nullptr;        // [rows, per_row]
  int32_t* return_rows = nullptr;  // [rows]: where its returns start, or -1 if the row is padding
};

// Plans the dispatch and writes a message for each rank.
void PackDispatch(CUstream_st* stream, const ExchangeLayout& layout, Rows rows,
                  const int32_t* experts, const float* weights, DispatchPlan plan,
                  std::byte* messages);

// `records` and `returns` give each rank's room, which its message need not fill. Whatever the
// messages hold, the result names only this rank's experts and stays within that room: after an
// aborted exchange the kernels behind it still run, on stale bytes.
void UnpackDispatch(CUstream_st* stream, const ExchangeLayout& layout, const std::byte* messages,
                    const RankRanges& records, const RankRanges& returns, const Arrivals& out);

// `slots` gives the row of `outputs` for each of the arrivals' assignments.
void PackReturns(CUstream_st* stream, const ExchangeLayout& layout, const Arrivals& arrivals,
                 Rows outputs, const int32_t* slots, float* returns);

// Gives each of this rank's assignments its row among the `returned` ones. A summed row goes to the
// first assignment that it includes, and the others get kElsewhere.
void LocateReturns(CUstream_st* stream, const ExchangeLayout& layout, int row_count,
                   const int32_t* experts, DispatchPlan plan, const RankRanges& returned,
                   int32_t* slots);

}  // namespace conclave::kernels::cuda
