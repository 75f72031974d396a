#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/attention/float8_tiles.h"
#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/libraries/dense_operands.h"
#include "kernels/cuda/multiply/weight_decoders.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;

__device__ uint4& ChunkAt(Rows rows, int row, int channel) {
  return *static_cast<uint4*>((RowOf(rows, row) + channel).data);
}

__device__ uint4 DecodeChunk(const Float8Block& block, int row, int channel) {
  const uint2 codes = *reinterpret_cast<const uint2*>(block.pairs(row) + channel / 2);
  const __nv_bfloat16 scale = block.scale(row);
  return {DecodeFloat8Pair(codes.x, 0, scale), DecodeFloat8Pair(codes.x, 1, scale),
          DecodeFloat8Pair(codes.y, 0, scale), DecodeFloat8Pair(codes.y, 1, scale)};
}

// In both of these a warp takes a position.
__global__ void GatherKeysAndValuesKernel(PagedCache cache, int table_offset, int first_head,
                                          Rows keys, Rows values) {
  const int position = WarpIndexInGrid();
  if (position >= keys.count) return;
  for (int column = LaneIndex() * kChunkChannels; column < keys.width;
       column += kLanes * kChunkChannels) {
    const int head = first_head + column / cache.head_size;
    const int channel = column % cache.head_size;
    uint4 key;
    uint4 value;
    if (cache.encoding == Encoding::kFloat8) {
      const auto block = Float8Block::Find(cache, table_offset, head, position);
      const int row = position % Float8Block::kBlockTokens;
      key = DecodeChunk(block, row, channel);
      value = DecodeChunk(block, Float8Block::kBlockTokens + row, channel);
    } else {
      const auto* pairs = FindKey<Bfloat16Cache>(cache, table_offset, head, position) + channel / 2;
      key = *reinterpret_cast<const uint4*>(pairs);
      value = *reinterpret_cast<const uint4*>(pairs + PairsToValue(cache));
    }
    ChunkAt(keys, position, column) = key;
    ChunkAt(values, position, column) = value;
  }
}

__global__ void GatherLatentsKernel(LatentCache cache, int table_offset, Rows latents, Rows tails) {
  const int position = WarpIndexInGrid();
  if (position >= latents.count) return;
  const std::byte* row = FindRow(cache, table_offset, position).address();
  for (int channel = LaneIndex() * kChunkChannels; channel < cache.format.width;
       channel += kLanes * kChunkChannels) {
    uint4& to = channel < latents.width ? ChunkAt(latents, position, channel)
                                        : ChunkAt(tails, position, channel - latents.width);
    to = cache.format.encoding == Encoding::kFloat8
             ? Float8Layout(cache.format).DecodeChunk(row, channel)
             : reinterpret_cast<const uint4*>(row)[channel / kChunkChannels];
  }
}

// blockIdx.y is the head. A thread takes one of its weights, in the order of the result.
__global__ void __launch_bounds__(kThreads)
    StackHeadsKernel(HeadMatrices matrices, bool transposes, Rows out) {
  const int count = matrices.inputs * matrices.outputs;
  const int own = static_cast<int>(blockIdx.x) * kThreads + ThreadIndex();
  const int index = min(own, count - 1);
  const int output = transposes ? index % out.width : index / out.width;
  const int column = transposes ? index / out.width : index % out.width;
  const WeightView weight(matrices.table[blockIdx.y]);
  float value = 0;
  WithGeneralDecoder(weight.format.encoding, [&](auto decoder) {
    value = decltype(decoder)::type::Value(weight, output, column);
  });
  if (own >= count) return;
  const int input = weight.input_order != nullptr ? weight.input_order[column] : column;
  const Values head = RowOf(out, 0) + ptrdiff_t{blockIdx.y} * count;
  head.Store(transposes ? input * out.width + output : output * out.width + input, value);
}

}  // namespace

void GatherKeysAndValues(cudaStream_t stream, const PagedCache& cache, int table_offset,
                         int first_head, Rows keys, Rows values) {
  Launch(GatherKeysAndValuesKernel, WarpPerItem(keys.count), stream, cache, table_offset,
         first_head, keys, values);
}

void GatherLatents(cudaStream_t stream, const LatentCache& cache, int table_offset, Rows latents,
                   Rows tails) {
  Launch(GatherLatentsKernel, WarpPerItem(latents.count), stream, cache, table_offset, latents,
         tails);
}

Matrix StackHeads(cudaStream_t stream, const HeadMatrices& matrices, bool transposes,
                  std::byte* to) {
  const Rows out{to, matrices.heads * (transposes ? matrices.inputs : matrices.outputs),
                 transposes ? matrices.outputs : matrices.inputs, Encoding::kBfloat16};
  const dim3 grid(DivideRoundingUp(matrices.inputs * matrices.outputs, kThreads), matrices.heads);
  Launch(StackHeadsKernel, {grid, kThreads}, stream, matrices, transposes, out);
  return {{out.type, out.count, out.width}, to};
}

}  // namespace conclave::kernels::cuda
