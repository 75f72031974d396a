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

struct ActivationRun {
  float values[kRunColumns] = {};

  // As four pairs of bfloat16.
  __device__ uint4 Rounded() const {
    return {RoundPair(values[0], values[1]), RoundPair(values[2], values[3]),
            RoundPair(values[4], values[5]), RoundPair(values[6], values[7])};
  }
};

// A lane's runs in one row of a tile's input, in the order of a matrix's columns. Outside the
// steps, the row or the tile they are zeros.
class ActivationRow {
 public:
  __device__ ActivationRow(const Tile& tile, const WeightView& weight, int row, StepRange steps)
      : weight_(weight), column_(steps.first * kStepColumns + FragmentRun() * kRunColumns) {
    int source = tile.first_row + min(row, tile.rows - 1);
    if (tile.source_rows != nullptr) source = __ldg(tile.source_rows + source);
    data_ = tile.in.row(source) + column_;
    end_ = row < tile.rows ? min(tile.in.width, steps.end * kStepColumns) - column_ : 0;
  }

  __device__ void Advance(int steps) {
    column_ += steps * kStepColumns;
    data_ += steps * kStepColumns;
    end_ -= steps * kStepColumns;
  }

  // kWide needs an input with aligned runs, and a matrix that is not permuted.
  template <bool kWide>
  __device__ ActivationRun Load(int ahead, int chunk) const {
    const int column = ahead * kStepColumns + chunk * kChunkColumns;
    ActivationRun run;
    if constexpr (kWide) {
      if (column >= end_) return run;
      const float4 low = __ldg(reinterpret_cast<const float4*>(data_ + column));
      const float4 high = __ldg(reinterpret_cast<const float4*>(data_ + column) + 1);
      run = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      const int32_t* order = weight_.input_order;
#pragma unroll
      for (int index = 0; index < kRunColumns; ++index) {
        int input = column + index;
        const bool inside = input < end_;
        if (inside && order != nullptr) input = __ldg(order + column_ + input) - column_;
        if (inside) run.values[index] = __ldg(data_ + input);
      }
    }
    return run;
  }

 private:
  const WeightView& weight_;
  int column_;  // of the lane's next run; the other two count from there
  const float* data_;
  int end_;
};

// One chunk of a strip, ready for the tensor cores.
template <typename Decoder>
class WeightChunk {
 public:
  __device__ WeightChunk(const Decoder& decoder, const auto& pieces,
                         const typename Decoder::Scales& scales, int chunk)
      : first_(decoder.Decode(pieces, scales, chunk, 0)),
        second_(decoder.Decode(pieces, scales, chunk, 1)) {}

  __device__ void MultiplyInto(Sums& sums, uint4 activations) const {
#pragma unroll
    for (int term = 0; term < Decoder::kTerms; ++term) {
      const uint32_t(&first)[4] = first_.pairs[term];
      const uint32_t(&second)[4] = second_.pairs[term];
      MmaBfloat16(sums.values, {first[0], second[0], first[1], second[1]},
                  {activations.x, activations.y});
      MmaBfloat16(sums.values, {first[2], second[2], first[3], second[3]},
                  {activations.z, activations.w});
    }
  }

 private:
  WeightRun<Decoder::kTerms> first_;
  WeightRun<Decoder::kTerms> second_;
};

// The roundings below are spelled out, so that no kernel fuses what another does not.

__device__ inline float ApplyGate(Gating gating, float gate, float up) {
  if (gating.limit != 0) {
    // Unlike fminf, these keep NaN.
    if (gate > gating.limit) gate = gating.limit;
    if (fabsf(up) > gating.limit) up = copysignf(gating.limit, up);
  }
  const float logit = gating.activation == Activation::kGeluTanh
                          ? __fmul_rn(gate, fmaf(__fmul_rn(gate, gate), kGeluCubic, kGeluLinear))
                          : gate;
  return __fmul_rn(up, gate / __fadd_rn(1.0F, expf(-logit)));
}

__device__ inline bool HasOutput(const Tile& tile, int output) {
  return tile.first_output + output < tile.projection.out.width;
}

// One output of a tile, in each of its rows.
class OutputColumn {
 public:
  __device__ OutputColumn(const Tile& tile, int output) : projection_(tile.projection) {
    const int column = tile.first_output + output;
    projection_.out.data = projection_.out.row(tile.first_row) + column;
    if (projection_.bias != nullptr) bias_ = __ldg(projection_.bias + column);
  }

  __device__ float& operator[](int row) const {
    return projection_.out.floats()[int64_t{row} * projection_.out.width];
  }

  // `before` matters only to a projection that accumulates.
  __device__ float Finish(float sum, float before) const {
    const float value = __fmul_rn(__fadd_rn(sum, bias_), projection_.scale);
    return projection_.accumulate ? __fadd_rn(value, before) : value;
  }

  __device__ void Store(int row, float sum) const {
    (*this)[row] = Finish(sum, projection_.accumulate ? (*this)[row] : 0);
  }

 private:
  Projection projection_;
  float bias_ = 0;
};

// One output from the sums of its segments, which lie `stride` apart. The gate's follow the rest.
__device__ inline float JoinSegments(const float* sums, int stride, int segments, bool gated,
                                     Gating gating) {
  const auto join = [&](int factor) {
    float total = 0;
#pragma unroll 4
    for (int segment = 0; segment < segments; ++segment) {
      total = __fadd_rn(total, sums[(factor * segments + segment) * stride]);
    }
    return total;
  };
  return gated ? ApplyGate(gating, join(1), join(0)) : join(0);
}

}  // namespace conclave::kernels::cuda
