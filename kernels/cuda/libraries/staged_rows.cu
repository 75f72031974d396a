#include <cuda_fp8.h>

#include "kernels/cache_scales.h"
#include "kernels/cuda/libraries/staged_rows.h"
#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/cuda/runtime/activations.h"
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

__device__ float4 LoadFour(Values row, int index) {
  if (row.is_float32()) return __ldg(static_cast<const float4*>(row.data) + index);
  const uint2 pairs = __ldg(static_cast<const uint2*>(row.data) + index);
  const float2 first = WidenPair(pairs.x);
  const float2 second = WidenPair(pairs.y);
  return {first.x, first.y, second.x, second.y};
}

// In both kernels a warp takes a row. Its data is null if there is none.
__device__ Values SourceOfWarp(const RowsToStage& job) {
  const int index = WarpIndexInGrid();
  const int row = (job.bounds != nullptr ? __ldg(job.bounds) : 0) + index;
  if (index >= job.count || (job.bounds != nullptr && row >= __ldg(job.bounds + 1))) return {};
  return RowOf(job.in, job.source_rows != nullptr ? __ldg(job.source_rows + row) : row);
}

__global__ void StageAsBfloat16Kernel(RowsToStage job, uint2* to) {
  const Values from = SourceOfWarp(job);
  if (from.data == nullptr) return;
  const int fours = job.in.width / 4;
  to += int64_t{WarpIndexInGrid()} * fours;
#pragma unroll 4
  for (int index = LaneIndex(); index < fours; index += kLanes) {
    const auto [x, y, z, w] = LoadFour(from, index);
    to[index] = {RoundPair(x, y), RoundPair(z, w)};
  }
}

// A block that is not finite gets a scale of NaN, which spoils only its row.
__global__ void StageAsFloat8Kernel(RowsToStage job, std::byte* codes, ScaleGrid scales) {
  const Values from = SourceOfWarp(job);
  if (from.data == nullptr) return;
  const int index = WarpIndexInGrid();
  std::byte* to =
      codes + int64_t{index} * job.in.width + CodeStep<8>::Place(LaneIndex() * kLaneValues);
  const int blocks = job.in.width / kScaleBlock;

  for (int first = 0; first < blocks; first += kBlocksAtOnce) {
    float4 loaded[kBlocksAtOnce];
#pragma unroll
    for (int turn = 0; turn < kBlocksAtOnce; ++turn) {
      loaded[turn] = LoadFour(from, min(first + turn, blocks - 1) * kLanes + LaneIndex());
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
      if (LaneIndex() == 0) scales.at(index, block) = scale;
    }
  }
}

}  // namespace

void StageAsFloat8(cudaStream_t stream, const RowsToStage& job, std::byte* codes,
                   ScaleGrid scales) {
  Launch(StageAsFloat8Kernel, WarpPerItem(job.count), stream, job, codes, scales);
}

void StageAsBfloat16(cudaStream_t stream, const RowsToStage& job, std::byte* to) {
  Launch(StageAsBfloat16Kernel, WarpPerItem(job.count), stream, job, reinterpret_cast<uint2*>(to));
}

}  // namespace conclave::kernels::cuda
