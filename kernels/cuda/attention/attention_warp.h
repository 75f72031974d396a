// The arithmetic of attention, for the queries of one warp.
//
// In a tensor core's result, four neighbouring lanes share rows r and r + 8 of a fragment, and each
// has two neighbouring columns out of every eight. So a lane serves two queries for each fragment.
// Every loop here is unrolled, or the arrays that it indexes would leave the registers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/attention_plan.h"
#include "kernels/cuda/attention/attention_tasks.h"
#include "kernels/cuda/attention/attention_tiles.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

template <typename Codec, typename Shape>
class WarpAttention {
 public:
  using Operands = SharedChunk<Shape::kChannels>;

  __device__ WarpAttention(const AttentionJob& job, const AttentionTask& task, int first_query)
      : job_(job), task_(task), first_query_(first_query) {
    const auto position = [&](int query) {
      return task.PositionOf(std::min(query, task.end_query - 1), job.group);
    };
    first_position_ = position(first_query);
    last_position_ = position(first_query + Shape::kWarpQueries - 1);
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) positions_[own] = position(QueryOf(own));
  }

  __device__ void BeginSplit() {
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      split_[own] = {};
#pragma unroll
      for (int index = 0; index < kOwnChannels; ++index) At(sums_, own, index) = 0;
    }
  }

  // Adds the tile that begins at position `start` to the current split.
  __device__ void AddTile(int start, Operands queries, Operands keys, Operands values) {
    const int last = start + kTileTokens - 1;
    if (start > last_position_ || last < job_.FirstVisible(first_position_)) return;
    Scores scores = {};
    MultiplyKeys(queries, keys, scores);
    const bool sees_all = last <= first_position_ && start >= job_.FirstVisible(last_position_);
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) Scale(own, scores);
    if (!sees_all) {
#pragma unroll
      for (int own = 0; own < kOwnQueries; ++own) Mask(own, start, scores);
    }
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) Weigh(own, scores);
    MultiplyValues(scores, values);
  }

  __device__ void EndSplit(bool first, bool last) {
#pragma unroll
    for (int own = 0; own < kOwnQueries; ++own) {
      split_[own].total = WarpReduce<kRowLanes>(split_[own].total, Sum());
      if (QueryOf(own) < task_.end_query) {
        if (task_.plan.spread()) {
          WritePartial(own);
        } else {
          Merge(own, first, last);
        }
      }
    }
  }

 private:
  static constexpr int kRowLanes = 4;
  static constexpr int kResultColumns = 8;
  static constexpr int kOwnQueries = 2 * Shape::kFragments;
  static constexpr int kOwnPositions = kTileTokens / kRowLanes;
  static constexpr int kOwnChannels = Shape::kChannels / kRowLanes;

  using Scores = float[Shape::kFragments][kTileTokens / kResultColumns][4];
  using Sums = float[Shape::kFragments][Shape::kChannels / kResultColumns][4];

  // This lane's entry number `index` for its query number `own`.
  // Its column is FirstColumn() + ColumnStep(index).
  template <typename Results>
  __device__ static float& At(Results& results, int own, int index) {
    return results[own / 2][index / 2][own % 2 * 2 + index % 2];
  }
  __device__ static int FirstColumn() { return LaneIndex() % kRowLanes * 2; }
  static constexpr int ColumnStep(int index) { return index / 2 * kResultColumns + index % 2; }
  __device__ bool InHead(int index) const {
    return ColumnStep(index) < job_.cache.head_size - FirstColumn();
  }
  __device__ static float2& PairAt(float* head, int index) {
    return *reinterpret_cast<float2*>(head + FirstColumn() + ColumnStep(index));
  }
  __device__ int QueryOf(int own) const {
    return first_query_ + own * (kFragmentSize / 2) + LaneIndex() / kRowLanes;
  }

  // Adds a times the 16 columns of b to two neighbouring results.
  __device__ static void Multiply(float (*results)[4], const uint32_t (&a)[4],
                                  const uint32_t (&b)[4]) {
    Codec::Multiply(results[0], a, {b[0], b[1]});
    Codec::Multiply(results[1], a, {b[2], b[3]});
  }

  __device__ static void MultiplyKeys(Operands queries, Operands keys, Scores& scores) {
    const int lane = LaneIndex();
    queries = queries.Step(lane % 16, lane / 16);
    keys = keys.Step(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < Operands::kPerRow; chunk += 2) {
      uint32_t a[Shape::kFragments][4];
#pragma unroll
      for (int fragment = 0; fragment < Shape::kFragments; ++fragment) {
        LoadMatrices(a[fragment], queries.At(fragment * kFragmentSize, chunk));
      }
#pragma unroll
      for (int first = 0; first < kTileTokens; first += kFragmentSize) {
        uint32_t b[4];
        LoadMatrices(b, keys.At(first, chunk));
#pragma unroll
        for (int fragment = 0; fragment < Shape::kFragments; ++fragment) {
          Multiply(&scores[fragment][first / kResultColumns], a[fragment], b);
        }
      }
    }
  }

  __device__ void Scale(int own, Scores& scores) const {
#pragma unroll
    for (int index = 0; index < kOwnPositions; ++index) {
      At(scores, own, index) *= job_.score_scale;
    }
  }

  __device__ void Mask(int own, int start, Scores& scores) const {
#pragma unroll
    for (int index = 0; index < kOwnPositions; ++index) {
      const int age = positions_[own] - start - FirstColumn() - ColumnStep(index);
      if (age < 0 || age >= job_.window) At(scores, own, index) = -kInfinity;
    }
  }

  // Turns the scores into weights, and rescales the query's sums to its new largest score.
  __device__ void Weigh(int own, Scores& scores) {
    Softmax& softmax = split_[own];
    float largest = softmax.largest;
#pragma unroll
    for (int index = 0; index < kOwnPositions; ++index) {
      largest = fmaxf(largest, At(scores, own, index));
    }
    largest = WarpReduce<kRowLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
    const float base = ScoreBase(largest);
    const float decay = Exp2(softmax.largest - base);
    softmax = {largest, softmax.total * decay};
#pragma unroll
    for (int index = 0; index < kOwnPositions; ++index) {
      float& score = At(scores, own, index);
      score = Exp2(score - base);
      softmax.total += score;
    }
#pragma unroll
    for (int index = 0; index < kOwnChannels; ++index) At(sums_, own, index) *= decay;
  }

  // Two neighbouring results are laid out just like the operand that they become.
  __device__ void MultiplyValues(const Scores& weights, Operands values) {
    values = values.Step(LaneIndex() % 16, LaneIndex() / 16);
#pragma unroll
    for (int first = 0; first < kTileTokens; first += kFragmentSize) {
      uint32_t a[Shape::kFragments][4];
#pragma unroll
      for (int index = 0; index < 4 * Shape::kFragments; ++index) {
        const auto& result = weights[index / 4][first / kResultColumns + index % 4 / 2];
        a[index / 4][index % 4] =
            Codec::ToOperands(result[index % 2 * 2], result[index % 2 * 2 + 1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < Operands::kPerRow; chunk += 2) {
        uint32_t b[4];
        LoadMatricesTransposed(b, values.At(first, chunk));
#pragma unroll
        for (int fragment = 0; fragment < Shape::kFragments; ++fragment) {
          Multiply(&sums_[fragment][chunk], a[fragment], b);
        }
      }
    }
  }

  __device__ void WritePartial(int own) {
    const int query = QueryOf(own);
    float* partial =
        task_.plan.Partial(job_.partials, query / job_.group,
                           task_.kv_head * job_.group + query % job_.group, task_.split);
#pragma unroll
    for (int index = 0; index < kOwnChannels; index += 2) {
      if (InHead(index))
        PairAt(partial, index) = {At(sums_, own, index), At(sums_, own, index + 1)};
    }
    if (FirstColumn() == 0) {
      *reinterpret_cast<Softmax*>(partial + job_.partials.softmax_offset) = split_[own];
    }
  }

  __device__ void Merge(int own, bool first, bool last) {
    constexpr int kPairs = kOwnChannels / 2;
    constexpr int kPairsAtOnce = 8;
    const ParkedSums<kOwnQueries * kPairs> parked(job_.parked);
    const Values out =
        RowOf(job_.out, 0) + (QueryOffset(job_, task_, QueryOf(own)) + FirstColumn());
    const Blend blend = MergeSplit(merged_[own], split_[own]);
    const float scale = FinalScale(merged_[own], job_.late_sinks,
                                   task_.kv_head * job_.group + QueryOf(own) % job_.group);
#pragma unroll
    for (int begin = 0; begin < kPairs; begin += kPairsAtOnce) {
      float2 earlier[kPairsAtOnce] = {};
#pragma unroll
      for (int pair = begin; pair < begin + kPairsAtOnce; ++pair) {
        if (!first) earlier[pair - begin] = parked[own * kPairs + pair];
      }
#pragma unroll
      for (int pair = begin; pair < begin + kPairsAtOnce; ++pair) {
        const float2 sums{blend(earlier[pair - begin].x, At(sums_, own, 2 * pair)),
                          blend(earlier[pair - begin].y, At(sums_, own, 2 * pair + 1))};
        if (!last) {
          parked[own * kPairs + pair] = sums;
        } else if (InHead(2 * pair)) {
          out.StorePair(ColumnStep(2 * pair) / 2, {sums.x * scale, sums.y * scale});
        }
      }
    }
  }

  const AttentionJob& job_;
  const AttentionTask& task_;
  int first_query_;
  int first_position_;  // of the warp's queries
  int last_position_;
  int positions_[kOwnQueries];
  Softmax merged_[kOwnQueries];
  Softmax split_[kOwnQueries];  // until the split ends, with the total of this lane's columns
  Sums sums_ = {};
};

}  // namespace conclave::kernels::cuda
