// Searches of one row of logits by one block. Nothing sorts the vocabulary, and most searches skip
// most of it: the logits are surveyed first, for the largest of each group of neighbours.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/runtime/collectives.h"

namespace conclave::kernels::cuda {

inline constexpr int kLogitsPerLane = 4;
inline constexpr int kGroupTokens = kLogitsPerLane * kLanes;

// One lane's part of a group.
struct LaneLogits {
  int first_token;
  float values[kLogitsPerLane];  // -infinity beyond the vocabulary

  __device__ int token(int turn) const { return first_token + turn * kLanes; }
};

struct SurveyedLogits {
  const float* values;
  int count;
  const float* maxima;  // of each group; null makes the block's searches read them all

  constexpr int groups() const { return DivideRoundingUp(count, kGroupTokens); }

  __device__ LaneLogits Load(int group) const {
    LaneLogits lane{group * kGroupTokens + LaneIndex(), {}};
#pragma unroll
    for (int turn = 0; turn < kLogitsPerLane; ++turn) {
      lane.values[turn] = lane.token(turn) < count ? values[lane.token(turn)] : -kInfinity;
    }
    return lane;
  }

  // Calls visit(token, logit) for this lane's logits of a group that reach `floor`.
  template <typename Visit>
  __device__ void VisitGroup(int group, float floor, Visit& visit) const {
    if (maxima != nullptr && maxima[group] < floor) return;
    const LaneLogits lane = Load(group);
#pragma unroll
    for (int turn = 0; turn < kLogitsPerLane; ++turn) {
      if (lane.token(turn) < count && lane.values[turn] >= floor) {
        visit(lane.token(turn), lane.values[turn]);
      }
    }
  }

  // Likewise for the whole row, shared out among the block's threads.
  template <typename Visit>
  __device__ void ForEachAtLeast(float floor, Visit visit) const {
    for (int group = WarpIndex(); group < groups(); group += WarpCount()) {
      VisitGroup(group, floor, visit);
    }
  }
};

// Is not finite if the logits hold NaN or +infinity, or nothing but -infinity.
__device__ inline float LargestLogit(const SurveyedLogits& logits) {
  float largest = -kInfinity;
  for (int group = ThreadIndex(); group < logits.groups(); group += ThreadCount()) {
    largest = fmaxf(largest, logits.maxima[group]);
  }
  return BlockReduce(largest, Largest(), -kInfinity);
}

__device__ inline int FirstAtLeast(const SurveyedLogits& logits, float floor) {
  int from_end = 0;
  logits.ForEachAtLeast(floor, [&](int token, float /*logit*/) {
    from_end = std::max(from_end, logits.count - token);
  });
  return logits.count - BlockReduce(from_end, Largest());
}

// A 64-bit sum in shared memory, where only 32-bit atomics are quick.
struct SharedSum {
  uint32_t low;
  uint32_t high;

  __device__ void Add(uint64_t amount) {
    const auto low_part = static_cast<uint32_t>(amount);
    const bool carry = atomicAdd(&low, low_part) + low_part < low_part;
    const uint32_t high_part = static_cast<uint32_t>(amount >> 32) + (carry ? 1 : 0);
    if (high_part != 0) atomicAdd(&high, high_part);
  }
  __device__ uint64_t value() const { return uint64_t{high} << 32 | low; }
};

// The shared memory of a block that searches: the collectives', then a bin for each thread.
constexpr size_t SearchSharedBytes(int threads) {
  return kCollectiveBytes + threads * sizeof(SharedSum);
}

struct Threshold {
  float logit;
  uint64_t from_ties;  // how much of the target the larger logits leave to those that equal it
};

// The highest threshold at which the logits that reach it measure `target` together. Those between
// `floor` and `largest` must do so. Each round makes a histogram of the range that is left, from
// its top. Measures are integers, so the order of the additions does not matter.
template <typename Measure>
__device__ Threshold FindThreshold(const SurveyedLogits& logits, float floor, float largest,
                                   uint64_t target, Measure measure) {
  auto* bins = reinterpret_cast<SharedSum*>(SharedMemory<std::byte>() + kCollectiveBytes);
  const int bin_bits = 31 - __clz(ThreadCount());
  uint32_t high = OrderedKey(largest);
  for (uint32_t span = high - OrderedKey(floor); span > 0;) {
    const int shift = std::max(32 - __clz(static_cast<int>(span)) - bin_bits, 0);
    bins[ThreadIndex()] = {};
    __syncthreads();
    logits.ForEachAtLeast(FromOrderedKey(high - span), [&](int /*token*/, float logit) {
      const uint32_t depth = high - OrderedKey(logit);
      if (depth <= span) bins[depth >> shift].Add(measure(logit));
    });
    __syncthreads();
    const uint64_t own = bins[ThreadIndex()].value();
    const bool falls_short = BlockRunningSum(own) < target;
    const uint32_t passed = BlockReduce(falls_short ? 1U : 0U, Sum()) << shift;
    target -= BlockReduce(falls_short ? own : 0, Sum());
    high -= passed;
    span = std::min(span - passed, (1U << shift) - 1);
  }
  return {FromOrderedKey(high), target};
}

// 1 <= k <= logits.count.
__device__ inline Threshold KthLargest(const SurveyedLogits& logits, float largest, int k) {
  const auto one = [](float /*logit*/) { return uint64_t{1}; };
  float floor = -kInfinity;
  // The k largest maxima are k logits, so only their groups need to be read.
  if (k < logits.groups()) {
    floor = FindThreshold({logits.maxima, logits.groups(), nullptr}, floor, largest, k, one).logit;
  }
  return FindThreshold(logits, floor, largest, k, one);
}

}  // namespace conclave::kernels::cuda
