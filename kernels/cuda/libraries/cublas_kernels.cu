#include "kernels/cuda/libraries/cublas_kernels.h"
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;

// A block takes a row, and each thread a few values so that their loads overlap.
constexpr int kThreadValues = 4;

LaunchShape ShapeFor(int rows, int width) {
  return {dim3(rows, DivideRoundingUp(width, kThreads * kThreadValues)), kThreads};
}

__device__ int Column(int index) {
  return static_cast<int>((blockIdx.y * kThreadValues + index) * kThreads + threadIdx.x);
}

// Sets each column of the block's row of `out` to `compute(column)`.
template <typename Value, typename Compute>
__device__ void FillRow(Value* out, int width, Compute compute) {
  Value values[kThreadValues] = {};
#pragma unroll
  for (int index = 0; index < kThreadValues; ++index) {
    if (Column(index) < width) values[index] = compute(Column(index));
  }
#pragma unroll
  for (int index = 0; index < kThreadValues; ++index) {
    if (Column(index) < width) out[int64_t{blockIdx.x} * width + Column(index)] = values[index];
  }
}

__global__ void RoundRowsKernel(Rows in, uint16_t* out) {
  const float* row = in.floats() + int64_t{blockIdx.x} * in.width;
  FillRow(out, PaddedColumns(in.width), [&](int column) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(column < in.width ? row[column] : 0.0F));
  });
}

__global__ void ApplyBiasKernel(Projection projection) {
  const Rows out = projection.out;
  const float* row = out.floats() + int64_t{blockIdx.x} * out.width;
  FillRow(out.floats(), out.width, [&](int column) {
    return projection.scale * projection.bias[column] + (projection.accumulate ? row[column] : 0);
  });
}

__global__ void ApplyGatesKernel(Gating gating, const float* gates, Rows out) {
  const int64_t start = int64_t{blockIdx.x} * out.width;
  FillRow(out.floats(), out.width, [&](int column) {
    return ApplyGate(gating, gates[start + column], out.floats()[start + column]);
  });
}

}  // namespace

void RoundRows(cudaStream_t stream, Rows in, std::byte* out) {
  Launch(RoundRowsKernel, ShapeFor(in.count, PaddedColumns(in.width)), stream, in,
         reinterpret_cast<uint16_t*>(out));
}

void ApplyBias(cudaStream_t stream, const Projection& projection) {
  Launch(ApplyBiasKernel, ShapeFor(projection.out.count, projection.out.width), stream, projection);
}

void ApplyGates(cudaStream_t stream, Gating gating, const float* gates, Rows out) {
  Launch(ApplyGatesKernel, ShapeFor(out.count, out.width), stream, gating, gates, out);
}

}  // namespace conclave::kernels::cuda
