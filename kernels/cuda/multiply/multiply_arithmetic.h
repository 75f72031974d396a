// The arithmetic that the multiply's kernels share, which is why their results have the same bits.
#pragma once

#include "kernels/cuda/multiply/multiply_tiling.h"
#include "kernels/cuda/multiply/weight_decoders.h"
#include "kernels/cuda/runtime/ptx.h"
#include "kernels/gelu.h"

namespace conclave::kernels::cuda {

// Weights are the instruction's 16-row operand and activations its 8-row one, so that a batch of
// one row wastes less.
inline constexpr int kFragmentRows = 8;

// A lane's share of the sums of a strip with 8 rows of activations.
struct Sums {
  float values[4] = {};

  __device__ static int Output(int index) { return FragmentRow() + index / 2 * 8; }
  __device__ static int Row(int index) { return FragmentRun() * 2 + index % 2; }
};

// Whether a run of the input is one load.
__device__ inline bool IsDirect(const Tile& tile, const WeightView& weight) {
  return tile.has_direct_input && weight.input_order == nullptr;
}

// A lane's runs in one row of a tile's input, in the order of a matrix's columns. Rows past the
// tile's end may give anything. Nothing reads their products.
class ActivationRow {
 public:
  __device__ ActivationRow(const Tile& tile, const WeightView& weight, int row, int first_step)
      : tile_(tile), weight_(weight), row_(row) {
    int source = tile.first_row + min(row, tile.rows - 1);
    if (tile.source_rows != nullptr) source = __ldg(tile.source_rows + source);
    column_ = first_step * kStepColumns + FragmentRun() * kRunColumns;
    run_ = (tile.in + (source * tile.in_stride + column_)).data;
  }

  // kDirect needs IsDirect.
  template <bool kDirect>
  __device__ void Advance(int steps) {
    column_ += steps * kStepColumns;
    run_ =
        (Values{run_, kDirect ? Encoding::kBfloat16 : tile_.in.type} + steps * kStepColumns).data;
  }

  // As four pairs of bfloat16, with zeros past the row's end.
  template <bool kDirect>
  __device__ uint4 Load(int ahead, int chunk) const {
    const int first = ahead * kStepColumns + chunk * kChunkColumns;
    if constexpr (kDirect) {
      return __ldg(static_cast<const uint4*>(run_) + first / kRunColumns);
    } else {
      const Values run{run_, tile_.in.type};
      const int32_t* order = weight_.input_order;
      const int end = row_ < tile_.rows ? tile_.inputs - column_ : 0;
      const auto at = [&](int index) {
        if (index >= end) return 0.0F;
        return run[order != nullptr ? __ldg(order + column_ + index) - column_ : index];
      };
      const auto pair = [&](int index) { return RoundPair(at(index), at(index + 1)); };
      return {pair(first), pair(first + 2), pair(first + 4), pair(first + 6)};
    }
  }

 private:
  const Tile& tile_;
  const WeightView& weight_;
  int row_;
  int column_;  // of the lane's next run
  void* run_;
};

template <typename Decoder>
inline constexpr int kStepSpans = kStepChunks / Decoder::kSpanChunks;

// One span of a strip, ready for the tensor cores.
template <typename Decoder>
class WeightSpan {
  static constexpr int kChunks = Decoder::kSpanChunks;

 public:
  // The `wide` scales are from so many steps before this one.
  __device__ WeightSpan(const Decoder& decoder, const auto& pieces, const auto& wide,
                        int steps_before, int span) {
    const auto scales = decoder.ScalesAt(wide, steps_before, span);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Decoder::kScalesSums) scales_[half] = scales.of_sums[half];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        runs_[chunk][half] = decoder.Decode(pieces, scales, span * kChunks + chunk, half);
      }
    }
  }

  // `activations` has a run for each of the span's chunks.
  __device__ void MultiplyInto(Sums& sums, const uint4* activations) const {
    if constexpr (Decoder::kScalesSums) {
      Sums unscaled;
      AddProducts(unscaled, activations);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        sums.values[index] = fmaf(unscaled.values[index], scales_[index / 2], sums.values[index]);
      }
    } else {
      AddProducts(sums, activations);
    }
  }

 private:
  __device__ void AddProducts(Sums& sums, const uint4* activations) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int term = 0; term < Decoder::kTerms; ++term) {
        const uint32_t(&first)[4] = runs_[chunk][0].pairs[term];
        const uint32_t(&second)[4] = runs_[chunk][1].pairs[term];
        const uint4 run = activations[chunk];
        MmaBfloat16(sums.values, {first[0], second[0], first[1], second[1]}, {run.x, run.y});
        MmaBfloat16(sums.values, {first[2], second[2], first[3], second[3]}, {run.z, run.w});
      }
    }
  }

  WeightRun<Decoder::kTerms> runs_[kChunks][2];
  float scales_[2] = {};
};

// The roundings below are spelled out, so that no kernel fuses what another does not.

__device__ inline float ApplyGate(Gating gating, float gate, float up) {
  if (gating.limit != 0) {
    // Unlike fminf, these keep NaN.
    if (gate > gating.limit) gate = gating.limit;
    if (fabsf(up) > gating.limit) up = copysignf(gating.limit, up);
  }
  float logit = gate;
  if (gating.activation == Activation::kGeluTanh) {
    logit = __fmul_rn(gate, fmaf(__fmul_rn(gate, gate), kGeluCubic, kGeluLinear));
  } else if (gating.activation == Activation::kOffsetSwiglu) {
    logit = __fmul_rn(gate, kOffsetSwigluLinear);
    up = __fadd_rn(up, 1.0F);
  }
  return __fmul_rn(up, gate / __fadd_rn(1.0F, expf(-logit)));
}

// An output from its sum. `before` matters only to a projection that accumulates.
__device__ inline float FinishSum(const Projection& projection, float sum, float bias,
                                  float before) {
  const float value = __fmul_rn(__fadd_rn(sum, bias), projection.scale);
  return projection.accumulate ? __fadd_rn(value, before) : value;
}

// One output of a tile, in each of its rows.
class OutputColumn {
 public:
  __device__ OutputColumn(const Tile& tile, int output)
      : tile_(tile),
        first_(RowOf(tile.projection.out, 0) + (tile.first_row * tile.out_stride + output)),
        stride_(tile.out_stride),
        output_(output) {}

  __device__ float Before(int row) const {
    return tile_.projection.accumulate ? first_[row * stride_] : 0;
  }

  // `total_of(factor)` is the sum of all the segments.
  __device__ void Store(int row, float before, auto total_of) const {
    const auto product = [&](int factor) {
      return __fmul_rn(total_of(factor), tile_.factors[factor].unit);
    };
    const auto bias = [&](int index) {
      return tile_.projection.bias != nullptr ? __ldg(tile_.projection.bias + index) : 0;
    };
    const float sum = tile_.gated
                          ? ApplyGate(tile_.gating, __fadd_rn(product(1), bias(2 * output_)),
                                      __fadd_rn(product(0), bias(2 * output_ + 1)))
                          : product(0);
    first_.Store(row * stride_,
                 FinishSum(tile_.projection, sum, tile_.gated ? 0 : bias(output_), before));
  }

 private:
  const Tile& tile_;
  Values first_;
  int64_t stride_;
  int output_;
};

}  // namespace conclave::kernels::cuda
