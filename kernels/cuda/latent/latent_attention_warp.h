// The arithmetic of MLA and compressed attention, for one warp.
//
// The sums of 16 heads would not fit one warp's registers, so kSlices warps share those heads. Of
// each turn of 64 channels a warp has 16, both of the queries and of the sums. The warps add up
// their parts of the scores through shared memory, and each then computes the same softmax.
//
// A lane serves two heads, its `own` 0 and 1, as ptx.h lays out. Loops over turns are unrolled, or
// the arrays that they index would leave the registers.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention_tasks.h"
#include "kernels/cuda/latent/latent_attention_plan.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/multiply/fragments.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

inline constexpr int kWarpHeads = 16;
inline constexpr int kSlices = 4;
inline constexpr int kSliceChannels = 16;
inline constexpr int kTurnChannels = kSlices * kSliceChannels;
// From one item's operands to the next in shared memory. It is an odd number of chunks, so that the
// eight rows of a matrix load lie in different banks.
inline constexpr int kItemStride = kMaxLatentWidth * sizeof(uint16_t) + kChunkBytes;
// What a warp needs for its part of a tile's scores.
inline constexpr size_t kWarpScoreBytes = sizeof(float) * kWarpHeads * kTileItems;

template <typename Codec>
class LatentWarp {
 public:
  __device__ LatentWarp(const LatentJob& job, const LatentTask& task) : job_(job), task_(task) {
    const int width = job.attention.recent.format.width;
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      // Heads beyond the last repeat it, and are not written.
      const ptrdiff_t head = std::min(HeadOf(own), job.partials.heads - 1);
      const Values query = RowOf(job.queries, task.row) + head * width;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        queries_[turn][own] = LoadOperandPair<Codec>(query, width, ChannelOf(turn, 0));
        queries_[turn][own + 2] = LoadOperandPair<Codec>(query, width, ChannelOf(turn, 2));
      }
    }
  }

  // The sinks belong to a row's first split.
  __device__ void BeginSplit(bool has_sinks) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      split_[own] = {};
      if (has_sinks && HeadOf(own) < job_.partials.heads) {
        split_[own] = {job_.attention.sinks[HeadOf(own)] * std::numbers::log2e_v<float>,
                       FragmentRun() == 0 ? 1.0F : 0.0F};
      }
      ForEachSum(own, [](int /*channel*/, float& sum) { sum = 0; });
    }
  }

  // Called by the whole block. `visible` has a bit for each item, and the others are zeros.
  __device__ void AddTile(const std::byte* items, unsigned visible, float4* shared_scores) {
    items += WarpIndex() % kSlices * kSliceChannels * sizeof(uint16_t);
    Scores scores = {};
    MultiplyKeys(items, scores);
    AddSlices(shared_scores, scores);
#pragma unroll
    for (int own = 0; own < 2; ++own) Weigh(own, visible >> 2 * FragmentRun(), scores);
    MultiplyValues(scores, items);
  }

  __device__ void EndSplit(bool first, bool last) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      split_[own].total = WarpReduce<kHeadLanes>(split_[own].total, Sum());
      if (HeadOf(own) >= job_.partials.heads) continue;
      if (task_.partial != nullptr) {
        WritePartial(own);
      } else {
        Merge(own, first, last);
      }
    }
  }

 private:
  static constexpr int kTurns = kMaxLatentWidth / kTurnChannels;
  static constexpr int kValueTurns = kMaxLatentValueWidth / kTurnChannels;
  static constexpr int kTurnBytes = kTurnChannels * sizeof(uint16_t);
  static constexpr int kHeadLanes = 4;
  static constexpr int kScoreResults = kTileItems / 8;

  using Scores = float[kScoreResults][4];

  __device__ int HeadOf(int own) const {
    return task_.first_head + WarpIndex() / kSlices * kWarpHeads + own * 8 + FragmentRow();
  }
  // A lane has four channels of each turn: two pairs of neighbours.
  __device__ static int ChannelOf(int turn, int index) {
    return turn * kTurnChannels + index / 2 * 8 + index % 2 +
           (WarpIndex() % kSlices * kSliceChannels + FragmentRun() * 2);
  }

  template <typename Visit>
  __device__ void ForEachSum(int own, Visit visit) {
#pragma unroll
    for (int turn = 0; turn < kValueTurns; ++turn) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        visit(ChannelOf(turn, index), sums_[turn][index / 2][own * 2 + index % 2]);
      }
    }
  }

  __device__ void MultiplyKeys(const std::byte* items, Scores& scores) const {
    const int lane = LaneIndex();
    items += (lane / 16 * 8 + lane % 8) * kItemStride + lane / 8 % 2 * kChunkBytes;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kTurnChannels >= job_.attention.recent.format.width) break;
#pragma unroll
      for (int result = 0; result < kScoreResults; result += 2) {
        uint32_t keys[4];
        LoadMatrices(keys, items + (result * 8 * kItemStride + turn * kTurnBytes));
        Codec::Multiply(scores[result], queries_[turn], {keys[0], keys[1]});
        Codec::Multiply(scores[result + 1], queries_[turn], {keys[2], keys[3]});
      }
    }
  }

  __device__ static void AddSlices(float4* shared, Scores& scores) {
    const auto part = [shared](int warp, int result) -> float4& {
      return shared[(warp * kScoreResults + result) * kLanes + LaneIndex()];
    };
#pragma unroll
    for (int result = 0; result < kScoreResults; ++result) {
      const float(&own)[4] = scores[result];
      part(WarpIndex(), result) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (int result = 0; result < kScoreResults; ++result) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float4 next = part(WarpIndex() / kSlices * kSlices + slice, result);
        const float terms[] = {next.x, next.y, next.z, next.w};
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          scores[result][index] = slice == 0 ? terms[index] : scores[result][index] + terms[index];
        }
      }
    }
  }

  // Turns the scores into weights, and rescales the head's sums to its new largest score. The bits
  // of `visible` start at this lane's first item.
  __device__ void Weigh(int own, unsigned visible, Scores& scores) {
    const auto score = [&](int index) -> float& { return scores[index / 2][own * 2 + index % 2]; };
    Softmax& softmax = split_[own];
    float largest = softmax.largest;
#pragma unroll
    for (int index = 0; index < 2 * kScoreResults; ++index) {
      const bool is_visible = (visible >> (index / 2 * 8 + index % 2) & 1) != 0;
      score(index) = is_visible ? score(index) * job_.score_scale : -kInfinity;
      largest = fmaxf(largest, score(index));
    }
    largest = WarpReduce<kHeadLanes>(largest, Largest());
    const float base = ScoreBase(largest);
    const float decay = Exp2(softmax.largest - base);
    softmax = {largest, softmax.total * decay};
    ForEachSum(own, [decay](int /*channel*/, float& sum) { sum *= decay; });
#pragma unroll
    for (int index = 0; index < 2 * kScoreResults; ++index) {
      score(index) = Exp2(score(index) - base);
      softmax.total += score(index);
    }
  }

  __device__ void MultiplyValues(const Scores& weights, const std::byte* items) {
    uint32_t operands[kScoreResults / 2][4];
#pragma unroll
    for (int index = 0; index < 2 * kScoreResults; ++index) {
      const float(&result)[4] = weights[index / 2];
      operands[index / 4][index % 4] =
          Codec::ToOperands(result[index % 2 * 2], result[index % 2 * 2 + 1]);
    }
    items += LaneIndex() % 16 * kItemStride + LaneIndex() / 16 * kChunkBytes;
#pragma unroll
    for (int turn = 0; turn < kValueTurns; ++turn) {
      if (turn * kTurnChannels >= job_.partials.value_width) break;
#pragma unroll
      for (int half = 0; half < kScoreResults / 2; ++half) {
        uint32_t values[4];
        LoadMatricesTransposed(values, items + (half * 16 * kItemStride + turn * kTurnBytes));
        Codec::Multiply(sums_[turn][0], operands[half], {values[0], values[1]});
        Codec::Multiply(sums_[turn][1], operands[half], {values[2], values[3]});
      }
    }
  }

  __device__ void WritePartial(int own) {
    const Partials& partials = job_.partials;
    float* partial = task_.partial + ptrdiff_t{HeadOf(own)} * partials.width();
    ForEachSum(own, [&](int channel, float sum) {
      if (channel < partials.value_width) partial[channel] = sum;
    });
    if (ChannelOf(0, 0) == 0) {
      *reinterpret_cast<Softmax*>(partial + partials.softmax_offset) = split_[own];
    }
  }

  __device__ void Merge(int own, bool first, bool last) {
    constexpr int kPairs = 2 * kValueTurns;
    const ParkedSums<2 * kPairs> parked(job_.parked);
    const Blend blend = MergeSplit(merged_[own], split_[own]);
    const auto sums = [&](int pair) { return &sums_[pair / 2][pair % 2][own * 2]; };
    // All the loads come before the stores, so that they are in flight together.
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 earlier = first ? float2{0, 0} : parked[own * kPairs + pair];
      sums(pair)[0] = blend(earlier.x, sums(pair)[0]);
      sums(pair)[1] = blend(earlier.y, sums(pair)[1]);
    }
    if (!last) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        parked[own * kPairs + pair] = {sums(pair)[0], sums(pair)[1]};
      }
      return;
    }
    const int width = job_.partials.value_width;
    const Values out = RowOf(job_.out, task_.row) + ptrdiff_t{HeadOf(own)} * width;
    const float scale = 1 / merged_[own].total;
    ForEachSum(own, [&](int channel, float sum) {
      if (channel < width) out.Store(channel, sum * scale);
    });
  }

  const LatentJob& job_;
  const LatentTask& task_;
  uint32_t queries_[kTurns][4] = {};
  float sums_[kValueTurns][2][4] = {};
  Softmax merged_[2];
  Softmax split_[2];  // until the split ends, with the total of this lane's items
};

}  // namespace conclave::kernels::cuda
