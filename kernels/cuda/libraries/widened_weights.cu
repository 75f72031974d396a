// A block takes kScaleBlock rows and columns of a matrix, and each of its warps a strip.
#include <cuda_fp8.h>

#include "kernels/cache_scales.h"
#include "kernels/cuda/libraries/widened_weights.h"
#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kSteps = kScaleBlock / kStepColumns;
constexpr int kThreads = kScaleBlock / kStripRows * kLanes;

__device__ int FirstRow() {
  return static_cast<int>(blockIdx.y) * kScaleBlock + WarpIndex() * kStripRows;
}
__device__ int FirstStep() { return static_cast<int>(blockIdx.x) * kSteps; }

// A lane's weights, as bfloat16.
struct LaneRuns {
  WeightRun<1> runs[kSteps][2][kStepChunks];

  // Calls visit(row, the step's first column, its runs in that row), unless the strip lies past the
  // matrix.
  __device__ void ForEachStepOfARow(const Widening& job, auto visit) const {
    if (FirstRow() >= job.rows) return;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visit(int64_t{FirstRow() + half * 8 + FragmentRow()}, (FirstStep() + step) * kStepColumns,
              runs[step][half]);
      }
    }
  }
};

template <typename Codes>
__device__ LaneRuns Decode(const WeightView& matrix) {
  CodeDecoder<Codes> decoder(matrix, FirstRow());
  decoder.Advance(FirstStep());
  LaneRuns decoded;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 pieces[] = {__ldg(decoder.Address(step, 0))};
    const auto scales = decoder.LoadScales(FirstStep() + step);
#pragma unroll
    for (int run = 0; run < 2 * kStepChunks; ++run) {
      const int chunk = run / 2;
      decoded.runs[step][run % 2][chunk] =
          decoder.Decode(pieces, decoder.ScalesAt(scales, 0, chunk), chunk, run % 2);
    }
  }
  return decoded;
}

__device__ void StoreBfloat16(const Widening& job, const LaneRuns& weights) {
  auto* to = reinterpret_cast<uint16_t*>(job.values(static_cast<int>(blockIdx.z)));
  weights.ForEachStepOfARow(job, [&](int64_t row, int column, const auto& runs) {
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      const uint32_t(&pairs)[4] = runs[chunk].pairs[0];
      *reinterpret_cast<uint4*>(to + row * job.columns + column + chunk * kChunkColumns +
                                FragmentRun() * kRunColumns) = {pairs[0], pairs[1], pairs[2],
                                                                pairs[3]};
    }
  });
}

__device__ void StoreFloat8(const Widening& job, const LaneRuns& weights) {
  uint32_t largest = 0;
  weights.ForEachStepOfARow(job, [&](int64_t /*row*/, int /*column*/, const auto& runs) {
#pragma unroll
    for (int index = 0; index < 4 * kStepChunks; ++index) {
      const float2 pair = WidenPair(runs[index / 4].pairs[0][index % 4]);
      largest = max(largest, max(MagnitudeBits(pair.x), MagnitudeBits(pair.y)));
    }
  });
  const float scale = LatentScale(__uint_as_float(BlockReduce(largest, Largest())));
  const int matrix = static_cast<int>(blockIdx.z);
  if (ThreadIndex() == 0) job.scales(matrix)[blockIdx.y * gridDim.x + blockIdx.x] = scale;

  const auto encode = [inverse = 1 / scale](uint32_t pair) -> uint32_t {
    const float2 values = WidenPair(pair);
    return __nv_cvt_float2_to_fp8x2({values.x * inverse, values.y * inverse}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  weights.ForEachStepOfARow(job, [&](int64_t row, int column, const auto& runs) {
    const auto word = [&](int chunk, int first) {
      return encode(runs[chunk].pairs[0][first]) | encode(runs[chunk].pairs[0][first + 1]) << 16;
    };
    std::byte* to = job.values(matrix) + row * job.columns + column;
    *reinterpret_cast<uint4*>(to + CodeStep<8>::Place(FragmentRun() * kRunColumns)) = {
        word(0, 0), word(0, 2), word(1, 0), word(1, 2)};
  });
}

__global__ void __launch_bounds__(kThreads) WidenKernel(Widening job) {
  const Matrix& source = job.sources[blockIdx.z];
  if (source.data == nullptr) return;
  const WeightView matrix(source);
  const LaneRuns weights = matrix.format.encoding == Encoding::kInt4
                               ? Decode<IntegerCodes<4>>(matrix)
                               : Decode<TableCodes>(matrix);
  job.is_float8 ? StoreFloat8(job, weights) : StoreBfloat16(job, weights);
}

}  // namespace

void Widen(cudaStream_t stream, const Widening& job) {
  const dim3 grid(job.columns / kScaleBlock, DivideRoundingUp(job.rows, kScaleBlock), job.count);
  Launch(WidenKernel, {grid, dim3(kThreads), kCollectiveBytes}, stream, job);
}

}  // namespace conclave::kernels::cuda
