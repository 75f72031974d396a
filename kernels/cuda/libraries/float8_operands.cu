#include <cuda_fp8.h>

#include "kernels/cache_scales.h"
#include "kernels/cuda/libraries/block_scales.h"
#include "kernels/cuda/libraries/float8_operands.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kLaneValues = kScaleBlock / kLanes;
// A lane has the loads of so many blocks in flight.
constexpr int kBlocksAtOnce = 4;

__device__ uint32_t EncodePair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

// A warp takes a row. A block that is not finite gets a scale of NaN, which spoils only its row.
__global__ void QuantizeKernel(Quantizing job) {
  const int index = WarpIndexInGrid();
  const int row = job.first + index;
  if (index >= job.count || (job.end != nullptr && row >= __ldg(job.end))) return;
  const int source = job.source_rows != nullptr ? __ldg(job.source_rows + row) : row;
  const auto* from = reinterpret_cast<const float4*>(job.in.row(source)) + LaneIndex();
  std::byte* to =
      job.codes + int64_t{index} * job.in.width + CodeStep<8>::Place(LaneIndex() * kLaneValues);
  const int blocks = job.in.width / kScaleBlock;

  for (int first = 0; first < blocks; first += kBlocksAtOnce) {
    float4 loaded[kBlocksAtOnce];
#pragma unroll
    for (int turn = 0; turn < kBlocksAtOnce; ++turn) {
      loaded[turn] = __ldg(from + min(first + turn, blocks - 1) * kLanes);
    }
#pragma unroll
    for (int turn = 0; turn < kBlocksAtOnce; ++turn) {
      const int block = first + turn;
      if (block >= blocks) break;
      const auto [x, y, z, w] = loaded[turn];
      const uint32_t largest =
          max(max(MagnitudeBits(x), MagnitudeBits(y)), max(MagnitudeBits(z), MagnitudeBits(w)));
      const float scale = CacheScale(WarpReduce(largest, Largest()));
      const float inverse = 1 / scale;
      *reinterpret_cast<uint32_t*>(to + block * kScaleBlock) =
          EncodePair(x * inverse, y * inverse) | EncodePair(z * inverse, w * inverse) << 16;
      if (LaneIndex() == 0) job.scales.at(index, block) = scale;
    }
  }
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    WidenScalesKernel(Matrix weight, ScaleGrid out) {
  WidenBlockScales(weight, out);
}

}  // namespace

void Quantize(cudaStream_t stream, const Quantizing& job) {
  Launch(QuantizeKernel, WarpPerItem(job.count), stream, job);
}

void WidenScales(cudaStream_t stream, const Matrix& weight, ScaleGrid out) {
  const int scales = DivideRoundingUp(weight.format.rows, kScaleBlock) * out.row_stride;
  Launch(WidenScalesKernel, {1, dim3(ThreadsFor(scales))}, stream, weight, out);
}

}  // namespace conclave::kernels::cuda
