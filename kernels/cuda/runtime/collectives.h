// What the threads of a warp or a block compute together. All of them must make each call. Blocks
// are one-dimensional and made of whole warps.
//
// CUB has these too, but does not promise an order of summation, on which batch invariance rests.
// Its inline PTX could not run in the tests' emulator either.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/arithmetic.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/ptx.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A block with a thread for each item, if `limit` allows it.
constexpr int ThreadsFor(int items, int limit = kMaxBlockThreads) {
  return std::clamp(RoundUp(items, kLanes), int{kLanes}, limit);
}

// For a kernel that finds its item by WarpIndexInGrid, which may lie beyond the last one.
inline LaunchShape WarpPerItem(int items) {
  constexpr int kWarps = 4;
  return {dim3(DivideRoundingUp(items, kWarps)), dim3(kWarps * kLanes)};
}

__device__ inline int ThreadIndex() { return static_cast<int>(threadIdx.x); }
__device__ inline int ThreadCount() { return static_cast<int>(blockDim.x); }
__device__ inline int LaneIndex() { return ThreadIndex() % kLanes; }
__device__ inline int WarpIndex() { return ThreadIndex() / kLanes; }
__device__ inline int WarpCount() { return ThreadCount() / kLanes; }
__device__ inline int WarpIndexInGrid() {
  return static_cast<int>(blockIdx.x) * WarpCount() + WarpIndex();
}

__device__ inline int FirstLane(unsigned lanes) { return __ffs(static_cast<int>(lanes)) - 1; }
__device__ inline int CountLanesBefore(unsigned lanes) {
  return __popc(lanes & ((1U << LaneIndex()) - 1));
}

struct Sum {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// Not for NaN.
struct Largest {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return a < b ? b : a;
  }
};

// Combines the values of each kWidth neighbouring lanes in a fixed order, and tells all of them.
template <int kWidth = kLanes, typename Value, typename Combine>
__device__ Value WarpReduce(Value value, Combine combine) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum of the values up to and including this lane's.
template <typename Value>
__device__ Value WarpRunningSum(Value value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Value earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (LaneIndex() >= distance) value += earlier;
  }
  return value;
}

// The block's collectives use this much from the start of its shared memory.
inline constexpr size_t kCollectiveBytes = kLanes * sizeof(uint64_t);

// Lane i gets the value of warp i's last lane, or `otherwise` if there is no such warp.
template <typename Value>
__device__ Value ShareAmongWarps(Value value, Value otherwise) {
  auto* shared = SharedMemory<Value>();
  if (LaneIndex() == kLanes - 1) shared[WarpIndex()] = value;
  __syncthreads();
  value = LaneIndex() < WarpCount() ? shared[LaneIndex()] : otherwise;
  __syncthreads();
  return value;
}

// The order is fixed by the size of the block.
template <typename Value, typename Combine>
__device__ Value BlockReduce(Value value, Combine combine, Value identity = {}) {
  value = WarpReduce(value, combine);
  return WarpCount() == 1 ? value : WarpReduce(ShareAmongWarps(value, identity), combine);
}

template <typename Value>
__device__ Value BlockRunningSum(Value value) {
  value = WarpRunningSum(value);
  if (WarpCount() == 1) return value;
  const Value of_warp = ShareAmongWarps(value, Value{});
  return value + WarpReduce(LaneIndex() < WarpIndex() ? of_warp : Value{}, Sum());
}

// Integers that are ordered like the floats, which are not NaN. Both zeros have the same key.
__device__ inline uint32_t OrderedKey(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float FromOrderedKey(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

__device__ inline bool HoldsRow(const SequenceRows& sequence, int row) {
  return row >= sequence.first_row && row < sequence.first_row + sequence.row_count;
}

// The sequence that a row belongs to, or null for padding. The warp searches together.
__device__ inline const SequenceRows* FindSequence(SequenceBatch batch, int row) {
  // In a step that only decodes, each sequence has one row.
  if (row < batch.count && HoldsRow(batch.sequences[row], row)) return batch.sequences + row;
  for (int first = 0; first < batch.count; first += kLanes) {
    const int index = first + LaneIndex();
    const unsigned found =
        __ballot_sync(kAllLanes, index < batch.count && HoldsRow(batch.sequences[index], row));
    if (found != 0) return batch.sequences + first + FirstLane(found);
  }
  return nullptr;
}

}  // namespace conclave::kernels::cuda
