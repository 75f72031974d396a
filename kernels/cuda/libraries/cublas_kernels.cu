#include "kernels/cuda/libraries/cublas_kernels.h"
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;

// A block takes a row, and each thread a few values so that their loads overlap.
constexpr int kThreadValues = 4;

LaunchShape ShapeFor(Rows out) {
  return {dim3(out.count, DivideRoundingUp(out.width, kThreads * kThreadValues)), kThreads};
}

__device__ int Column(int index) {
  return static_cast<int>((blockIdx.y * kThreadValues + index) * kThreads + threadIdx.x);
}

// Sets each column of the block's row of `out` to `compute(column)`.
__device__ void FillRow(Rows out, auto compute) {
  float values[kThreadValues] = {};
#pragma unroll
  for (int index = 0; index < kThreadValues; ++index) {
    if (Column(index) < out.width) values[index] = compute(Column(index));
  }
#pragma unroll
  for (int index = 0; index < kThreadValues; ++index) {
    if (Column(index) < out.width) RowOf(out, blockIdx.x).Store(Column(index), values[index]);
  }
}

__global__ void RoundRowsKernel(Rows in, Rows out) {
  FillRow(out, [&](int column) { return column < in.width ? RowOf(in, blockIdx.x)[column] : 0; });
}

__global__ void FinishProductsKernel(const float* sums, const float* gates, Gating gating,
                                     Projection projection) {
  const int64_t start = int64_t{blockIdx.x} * projection.out.width;
  FillRow(projection.out, [&](int column) {
    const float sum = sums[start + column];
    return FinishSum(projection,
                     gates != nullptr ? ApplyGate(gating, gates[start + column], sum) : sum,
                     projection.bias != nullptr ? projection.bias[column] : 0,
                     projection.accumulate ? RowOf(projection.out, blockIdx.x)[column] : 0);
  });
}

}  // namespace

void RoundRows(cudaStream_t stream, Rows in, std::byte* out) {
  const Rows padded{out, in.count, PaddedColumns(in.width), Encoding::kBfloat16};
  Launch(RoundRowsKernel, ShapeFor(padded), stream, in, padded);
}

void FinishProducts(cudaStream_t stream, const float* sums, const float* gates, Gating gating,
                    const Projection& projection) {
  Launch(FinishProductsKernel, ShapeFor(projection.out), stream, sums, gates, gating, projection);
}

}  // namespace conclave::kernels::cuda
