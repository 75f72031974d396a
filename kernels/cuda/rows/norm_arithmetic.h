// The arithmetic of norming a row and of rotating a head, which several kernels share. Some run it
// on what they have just written, so no activation is read through the read-only cache.
#pragma once

#include <cmath>

#include "kernels/cuda/rows/rowwise.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/gate_math.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

__device__ inline float SumOfSquares(Values values, int count, int first, int stride) {
  float sum = 0;
#pragma unroll 4
  for (int index = first; index < count; index += stride) {
    sum = fmaf(values[index], values[index], sum);
  }
  return sum;
}

// Called by the whole block, with kCollectiveBytes of shared memory. The row is summed in kLanes
// shares, each by one warp, so the result does not depend on how many warps there are.
__device__ inline void NormRow(const NormJob& job, int row) {
  const Values in = RowOf(job.in, row);
  const Values out = RowOf(job.out, row);
  const int width = job.in.width;
  auto* shares = SharedMemory<float>();
  for (int share = WarpIndex(); share < kLanes; share += WarpCount()) {
    const float own = SumOfSquares(in, width, share * kLanes + LaneIndex(), kLanes * kLanes);
    const float squares = share * kLanes < width ? WarpReduce(own, Sum()) : 0;
    if (LaneIndex() == 0) shares[share] = squares;
  }
  __syncthreads();
  const float scale = NormScale(WarpReduce(shares[LaneIndex()], Sum()), width, job.norm.epsilon);

  // A load that followed a store would wait its turn, as they might have one address.
  constexpr int kAtOnce = 4;
  for (int first = ThreadIndex(); first < width; first += kAtOnce * ThreadCount()) {
    float results[kAtOnce];
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      const int index = min(first + turn * ThreadCount(), width - 1);
      const float scaled = in[index] * scale;
      const float weight = __ldg(job.norm.weight + index);
      results[turn] = job.accumulates ? fmaf(scaled, weight, out[index]) : scaled * weight;
    }
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      const int index = first + turn * ThreadCount();
      if (index < width) out.Store(index, results[turn]);
    }
  }
}

__device__ inline void Rotate(float& first, float& second, float cosine, float sine) {
  const float before = first;
  first = fmaf(-second, sine, before * cosine);
  second = fmaf(before, sine, second * cosine);
}

// What Device::NormAndRotate does to a head.
constexpr TailRotation HeadRotation(int head_size, Norm norm, RotaryPairing pairing) {
  return {head_size, norm.weight == nullptr ? 0 : head_size, norm, pairing};
}

// Called by a whole warp. The head's rotary channels start at `first_rotary`, and `factors` is its
// one row of them.
__device__ inline void NormAndRotateHead(Values head, const TailRotation& rotation,
                                         int first_rotary, Rows factors) {
  const int pairs = factors.width / 2;
  const Norm norm = rotation.norm;
  float scale = 1;
  if (rotation.normed_channels > 0) {
    const float squares = SumOfSquares(head, rotation.normed_channels, LaneIndex(), kLanes);
    scale = NormScale(WarpReduce(squares, Sum()), rotation.normed_channels, norm.epsilon);
  }
  const auto normed = [&](int channel) {
    if (channel >= rotation.normed_channels) return head[channel];
    return head[channel] * scale * (norm.weight == nullptr ? 1 : __ldg(norm.weight + channel));
  };
  const bool halves = rotation.pairing == RotaryPairing::kHalves;
  for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
    const float cosine = __ldg(factors.floats() + pair);
    const float sine =
        __ldg(factors.floats() + pairs + pair) * (rotation.is_inverse ? -1.0F : 1.0F);
    const int lower = first_rotary + (halves ? pair : 2 * pair);
    const int upper = lower + (halves ? pairs : 1);
    float first = normed(lower);
    float second = normed(upper);
    Rotate(first, second, cosine, sine);
    head.Store(lower, first);
    head.Store(upper, second);
  }
  for (int channel = LaneIndex(); channel < rotation.normed_channels; channel += kLanes) {
    const bool is_rotary = channel >= first_rotary && channel < first_rotary + 2 * pairs;
    if (!is_rotary) head.Store(channel, normed(channel));
  }
}

}  // namespace conclave::kernels::cuda
