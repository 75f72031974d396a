#include <cuda_bf16.h>

#include <algorithm>

#include "kernels/cuda/exchange/exchange_kernels.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kPlanThreads = 128;
constexpr int kRowThreads = 256;

template <typename Byte>
__device__ Byte* RecordAt(const ExchangeLayout& layout, Byte* messages, int rank, int index) {
  return messages + rank * layout.message_stride + kMessageHeaderBytes +
         index * layout.record_bytes;
}

__device__ int OwnerOf(const ExchangeLayout& layout, int32_t expert) {
  return expert >= 0 && expert < layout.experts ? layout.owners[expert] : -1;
}

// How many of `count` choices belong to `rank`.
__device__ int CountOwned(const ExchangeLayout& layout, const int32_t* choices, int count,
                          int rank) {
  int owned = 0;
  for (int choice = 0; choice < count; ++choice) owned += OwnerOf(layout, choices[choice]) == rank;
  return owned;
}

// The sum of `value` over the block's earlier threads. `total` gets the sum over all of them.
__device__ int SumOfEarlier(int value, int& total) {
  total = BlockReduce(value, Sum());
  return BlockRunningSum(value) - value;
}

// A block for each rank.
__global__ void PlanKernel(ExchangeLayout layout, int row_count, const int32_t* experts,
                           DispatchPlan plan, std::byte* messages) {
  const int rank = blockIdx.x;
  DispatchCounts so_far;
  for (int first = 0; first < row_count; first += kPlanThreads) {
    const int row = first + threadIdx.x;
    const int owned = row < row_count
                          ? CountOwned(layout, experts + row * layout.per_row, layout.per_row, rank)
                          : 0;
    const int records = owned > 0 ? 1 : 0;
    DispatchCounts added;
    const int record = so_far.records + SumOfEarlier(records, added.records);
    const int first_return =
        so_far.returns + SumOfEarlier(layout.sums_outputs ? records : owned, added.returns);
    if (row < row_count)
      plan.places[rank * row_count + row] = {owned > 0 ? record : -1, first_return};
    so_far.records += added.records;
    so_far.returns += added.returns;
  }
  if (threadIdx.x != 0) return;
  plan.totals[rank] = so_far;
  *reinterpret_cast<int32_t*>(messages + rank * layout.message_stride) = so_far.records;
}

// A block for each row and rank.
__global__ void PackKernel(ExchangeLayout layout, Rows rows, const int32_t* experts,
                           const float* weights, DispatchPlan plan, std::byte* messages) {
  const int row = blockIdx.x;
  const int rank = blockIdx.y;
  const DispatchCounts place = plan.places[rank * rows.count + row];
  if (place.records < 0) return;

  std::byte* const record = RecordAt(layout, messages, rank, place.records);
  auto* const words = reinterpret_cast<int32_t*>(record);
  if (threadIdx.x == 0) words[0] = place.returns;
  for (int choice = threadIdx.x; choice < layout.per_row; choice += blockDim.x) {
    words[1 + choice] = experts[row * layout.per_row + choice];
    words[1 + layout.per_row + choice] = __float_as_int(weights[row * layout.per_row + choice]);
  }
  const float* const from = rows.floats() + static_cast<size_t>(row) * rows.width;
  auto* const values = reinterpret_cast<__nv_bfloat16*>(record + layout.values_offset);
  for (int column = threadIdx.x; column < rows.width; column += blockDim.x) {
    values[column] = __float2bfloat16_rn(from[column]);
  }
}

// A block for each place in the longest range, and each rank.
__global__ void UnpackKernel(ExchangeLayout layout, const std::byte* messages, RankRanges records,
                             RankRanges returns, Arrivals out) {
  const int index = blockIdx.x;
  const int rank = blockIdx.y;
  const int row = records.first[rank] + index;
  if (row >= records.first[rank + 1]) return;

  const std::byte* const record = RecordAt(layout, messages, rank, index);
  const auto* const words = reinterpret_cast<const int32_t*>(record);
  bool live = index < *reinterpret_cast<const int32_t*>(messages + rank * layout.message_stride);
  if (live) {
    const int count =
        layout.sums_outputs ? 1 : CountOwned(layout, words + 1, layout.per_row, layout.rank);
    live = words[0] >= 0 && words[0] <= returns.first[rank + 1] - returns.first[rank] - count;
  }
  if (threadIdx.x == 0) out.return_rows[row] = live ? returns.first[rank] + words[0] : -1;
  for (int choice = threadIdx.x; choice < layout.per_row; choice += blockDim.x) {
    const bool here = live && OwnerOf(layout, words[1 + choice]) == layout.rank;
    out.experts[row * layout.per_row + choice] = here ? words[1 + choice] : kElsewhere;
    out.weights[row * layout.per_row + choice] =
        here ? __int_as_float(words[1 + layout.per_row + choice]) : 0;
  }
  if (!live) return;
  const auto* const values = reinterpret_cast<const __nv_bfloat16*>(record + layout.values_offset);
  float* const to = out.rows.floats() + static_cast<size_t>(row) * layout.width;
  for (int column = threadIdx.x; column < layout.width; column += blockDim.x) {
    to[column] = __bfloat162float(values[column]);
  }
}

// A block for each arrival and each kRowThreads columns.
__global__ void ReturnKernel(ExchangeLayout layout, Arrivals arrivals, Rows outputs,
                             const int32_t* slots, float* returns) {
  const int row = blockIdx.x;
  const int column = blockIdx.y * kRowThreads + threadIdx.x;
  const int return_row = arrivals.return_rows[row];
  if (return_row < 0 || column >= layout.width) return;

  float* to = returns + static_cast<size_t>(return_row) * layout.width + column;
  float sum = 0;
  for (int index = row * layout.per_row; index < (row + 1) * layout.per_row; ++index) {
    if (slots[index] == kElsewhere) continue;
    const float value = outputs.floats()[static_cast<size_t>(slots[index]) * layout.width + column];
    if (layout.sums_outputs) {
      sum = fmaf(arrivals.weights[index], value, sum);
    } else {
      *to = value;
      to += layout.width;
    }
  }
  if (layout.sums_outputs) *to = sum;
}

// A thread for each assignment.
__global__ void LocateKernel(ExchangeLayout layout, int row_count, const int32_t* experts,
                             DispatchPlan plan, RankRanges returned, int32_t* slots) {
  const int index = blockIdx.x * kRowThreads + threadIdx.x;
  const int row = index / layout.per_row;
  if (row >= row_count) return;
  const int rank = OwnerOf(layout, experts[index]);
  const int earlier =
      CountOwned(layout, experts + row * layout.per_row, index % layout.per_row, rank);
  slots[index] = rank < 0 || (layout.sums_outputs && earlier > 0)
                     ? kElsewhere
                     : returned.first[rank] + plan.places[rank * row_count + row].returns + earlier;
}

}  // namespace

void PackDispatch(cudaStream_t stream, const ExchangeLayout& layout, Rows rows,
                  const int32_t* experts, const float* weights, DispatchPlan plan,
                  std::byte* messages) {
  Launch(PlanKernel, {dim3(layout.group_size), dim3(kPlanThreads), kCollectiveBytes}, stream,
         layout, rows.count, experts, plan, messages);
  Launch(PackKernel, {dim3(rows.count, layout.group_size), dim3(kRowThreads)}, stream, layout, rows,
         experts, weights, plan, messages);
}

void UnpackDispatch(cudaStream_t stream, const ExchangeLayout& layout, const std::byte* messages,
                    const RankRanges& records, const RankRanges& returns, const Arrivals& out) {
  int longest = 0;
  for (int rank = 0; rank < layout.group_size; ++rank) {
    longest = std::max(longest, records.first[rank + 1] - records.first[rank]);
  }
  Launch(UnpackKernel, {dim3(longest, layout.group_size), dim3(kRowThreads)}, stream, layout,
         messages, records, returns, out);
}

void PackReturns(cudaStream_t stream, const ExchangeLayout& layout, const Arrivals& arrivals,
                 Rows outputs, const int32_t* slots, float* returns) {
  const dim3 grid(arrivals.rows.count, DivideRoundingUp(layout.width, kRowThreads));
  Launch(ReturnKernel, {grid, dim3(kRowThreads)}, stream, layout, arrivals, outputs, slots,
         returns);
}

void LocateReturns(cudaStream_t stream, const ExchangeLayout& layout, int row_count,
                   const int32_t* experts, DispatchPlan plan, const RankRanges& returned,
                   int32_t* slots) {
  const dim3 grid(DivideRoundingUp(row_count * layout.per_row, kRowThreads));
  Launch(LocateKernel, {grid, dim3(kRowThreads)}, stream, layout, row_count, experts, plan,
         returned, slots);
}

}  // namespace conclave::kernels::cuda
