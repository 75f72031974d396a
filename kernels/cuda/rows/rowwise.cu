#include <cmath>

#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/rows/rowwise.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

// So many loads are in flight in each thread of a block that takes a whole row.
constexpr int kValuesPerThread = 4;

LaunchShape BlockPerRow(Rows rows) {
  return {dim3(rows.count), dim3(ThreadsFor(rows.width / kValuesPerThread)), kCollectiveBytes};
}

// A warp copies up to so many values of one run.
constexpr int kPieceValues = 8 * kLanes;

__global__ void CopyRunsKernel(Runs from, RunCounts counts, int pieces, Runs to) {
  const int run = WarpIndexInGrid() / pieces;
  const int outer = run / counts.inner;
  const int inner = run % counts.inner;
  if (outer >= counts.outer) return;
  const float* source = from.floats() + outer * from.outer + inner * from.inner;
  float* target = to.floats() + outer * to.outer + inner * to.inner;
  const int first = WarpIndexInGrid() % pieces * kPieceValues + LaneIndex();
#pragma unroll
  for (int step = 0; step < kPieceValues; step += kLanes) {
    if (first + step < counts.width) target[first + step] = __ldg(source + first + step);
  }
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    GatherRowsKernel(Rows in, const int32_t* indices, Rows out) {
  const float* from = in.row(indices[blockIdx.x]);
  float* to = out.row(static_cast<int>(blockIdx.x));
#pragma unroll 4
  for (int index = ThreadIndex(); index < out.width; index += ThreadCount()) {
    to[index] = __ldg(from + index);
  }
}

template <bool kAccumulates>
__global__ void __launch_bounds__(kMaxBlockThreads) RmsNormKernel(Rows in, Norm norm, Rows out) {
  const float* from = in.row(static_cast<int>(blockIdx.x));
  float* to = out.row(static_cast<int>(blockIdx.x));
  const float squares = SumOfSquares(from, in.width, ThreadIndex(), ThreadCount());
  const float scale = NormScale(BlockReduce(squares, Sum()), in.width, norm.epsilon);
#pragma unroll 4
  for (int index = ThreadIndex(); index < in.width; index += ThreadCount()) {
    const float scaled = __ldg(from + index) * scale;
    const float weight = __ldg(norm.weight + index);
    to[index] = kAccumulates ? fmaf(scaled, weight, to[index]) : scaled * weight;
  }
}

__global__ void RotaryFactorsKernel(const int32_t* positions, const float* inverse_frequencies,
                                    float scale, Rows out) {
  const int row = WarpIndexInGrid();
  if (row >= out.count) return;
  const auto position = static_cast<float>(positions[row]);
  const int pairs = out.width / 2;
  for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
    float cosine = 0;
    float sine = 0;
    // Unlike the hardware's approximation, this stays accurate at an angle of millions.
    sincosf(position * inverse_frequencies[pair], &sine, &cosine);
    out.row(row)[pair] = cosine * scale;
    out.row(row)[pairs + pair] = sine * scale;
  }
}

// `heads` has a row for each head. Its rotary channels start at `first_rotary`.
__global__ void NormAndRotateKernel(Rows heads, int heads_per_row, TailRotation rotation,
                                    int first_rotary, Rows factors) {
  const int index = WarpIndexInGrid();
  if (index >= heads.count) return;
  float* head = heads.row(index);
  const float* cosines = factors.row(index / heads_per_row);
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
    const float cosine = __ldg(cosines + pair);
    const float sine = __ldg(cosines + pairs + pair) * (rotation.is_inverse ? -1.0F : 1.0F);
    const int lower = first_rotary + (halves ? pair : 2 * pair);
    const int upper = lower + (halves ? pairs : 1);
    float first = normed(lower);
    float second = normed(upper);
    Rotate(first, second, cosine, sine);
    head[lower] = first;
    head[upper] = second;
  }
  for (int channel = LaneIndex(); channel < rotation.normed_channels; channel += kLanes) {
    const bool is_rotary = channel >= first_rotary && channel < first_rotary + 2 * pairs;
    if (!is_rotary) head[channel] = normed(channel);
  }
}

void LaunchNormAndRotate(cudaStream_t stream, Rows heads, TailRotation rotation, int first_rotary,
                         Rows factors) {
  const int heads_per_row = heads.width / rotation.head_size;
  const Rows each_head{heads.data, heads.count * heads_per_row, rotation.head_size};
  Launch(NormAndRotateKernel, WarpPerItem(each_head.count), stream, each_head, heads_per_row,
         rotation, first_rotary, factors);
}

}  // namespace

void CopyRuns(cudaStream_t stream, Runs from, RunCounts counts, Runs to) {
  const int pieces = DivideRoundingUp(counts.width, kPieceValues);
  Launch(CopyRunsKernel, WarpPerItem(counts.outer * counts.inner * pieces), stream, from, counts,
         pieces, to);
}

void GatherRows(cudaStream_t stream, Rows in, const int32_t* indices, Rows out) {
  Launch(GatherRowsKernel, BlockPerRow(out), stream, in, indices, out);
}

void RmsNorm(cudaStream_t stream, Rows in, Norm norm, Rows out) {
  Launch(RmsNormKernel<false>, BlockPerRow(in), stream, in, norm, out);
}

void AddRmsNorm(cudaStream_t stream, Rows in, Norm norm, Rows out) {
  Launch(RmsNormKernel<true>, BlockPerRow(in), stream, in, norm, out);
}

void RotaryFactors(cudaStream_t stream, const int32_t* positions, const float* inverse_frequencies,
                   float scale, Rows out) {
  Launch(RotaryFactorsKernel, WarpPerItem(out.count), stream, positions, inverse_frequencies, scale,
         out);
}

void NormAndRotate(cudaStream_t stream, Rows heads, int head_size, Norm norm, Rows factors,
                   RotaryPairing pairing) {
  const int normed_channels = norm.weight == nullptr ? 0 : head_size;
  LaunchNormAndRotate(stream, heads, {head_size, normed_channels, norm, pairing}, 0, factors);
}

void NormAndRotateTail(cudaStream_t stream, Rows heads, TailRotation rotation, Rows factors) {
  LaunchNormAndRotate(stream, heads, rotation, rotation.head_size - factors.width, factors);
}

}  // namespace conclave::kernels::cuda
