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

// All the loads come before the stores, so that they are in flight together.
template <int kCount>
__device__ void CopySome(Values from, int first, int stride, int end, Values to) {
  float values[kCount];
#pragma unroll
  for (int turn = 0; turn < kCount; ++turn)
    values[turn] = from[min(first + turn * stride, end - 1)];
#pragma unroll
  for (int turn = 0; turn < kCount; ++turn) {
    if (first + turn * stride < end) to.Store(first + turn * stride, values[turn]);
  }
}

// A warp copies up to so many values of one run.
constexpr int kPieceValues = 8 * kLanes;

__global__ void CopyRunsKernel(Runs from, RunCounts counts, int pieces, Runs to) {
  const int run = WarpIndexInGrid() / pieces;
  const int outer = run / counts.inner;
  const int inner = run % counts.inner;
  if (outer >= counts.outer) return;
  const Values source = Values{from.data, from.type} + (outer * from.outer + inner * from.inner);
  const Values target = Values{to.data, to.type} + (outer * to.outer + inner * to.inner);
  const int first = WarpIndexInGrid() % pieces * kPieceValues + LaneIndex();
  CopySome<kPieceValues / kLanes>(source, first, kLanes, counts.width, target);
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    GatherRowsKernel(Rows in, const int32_t* indices, Rows out) {
  for (int first = ThreadIndex(); first < out.width; first += kValuesPerThread * ThreadCount()) {
    CopySome<kValuesPerThread>(RowOf(in, indices[blockIdx.x]), first, ThreadCount(), out.width,
                               RowOf(out, blockIdx.x));
  }
}

__global__ void __launch_bounds__(kMaxBlockThreads) RmsNormKernel(NormJob job) {
  NormRow(job, static_cast<int>(blockIdx.x));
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
  NormAndRotateHead(RowOf(heads, index), rotation, first_rotary,
                    factors.slice(index / heads_per_row, 1));
}

void LaunchNormAndRotate(cudaStream_t stream, Rows heads, TailRotation rotation, int first_rotary,
                         Rows factors) {
  const int heads_per_row = heads.width / rotation.head_size;
  const Rows each_head = heads.reshaped(rotation.head_size);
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

void RmsNorm(cudaStream_t stream, const NormJob& job) {
  Launch(RmsNormKernel, BlockPerRow(job.in), stream, job);
}

void RotaryFactors(cudaStream_t stream, const int32_t* positions, const float* inverse_frequencies,
                   float scale, Rows out) {
  Launch(RotaryFactorsKernel, WarpPerItem(out.count), stream, positions, inverse_frequencies, scale,
         out);
}

void NormAndRotate(cudaStream_t stream, Rows heads, int head_size, Norm norm, Rows factors,
                   RotaryPairing pairing) {
  LaunchNormAndRotate(stream, heads, HeadRotation(head_size, norm, pairing), 0, factors);
}

void NormAndRotateTail(cudaStream_t stream, Rows heads, TailRotation rotation, Rows factors) {
  LaunchNormAndRotate(stream, heads, rotation, rotation.head_size - factors.width, factors);
}

}  // namespace conclave::kernels::cuda
