// Writes latent rows: a token's own, or an entry that is compressed from several tokens.
#include <cuda_fp8.h>

#include <cmath>

#include "kernels/cache_scales.h"
#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

__device__ void EncodeFloat8Row(Values from, LatentRowFormat format, std::byte* to) {
  constexpr int kLaneChannels = kLatentScaleChannels / kLanes;
  const Float8Layout layout(format);
  const int narrow = layout.narrow_channels();
  for (int first = 0; first < narrow; first += kLatentScaleChannels) {
    float values[kLaneChannels];
    uint32_t largest = 0;
#pragma unroll
    for (int turn = 0; turn < kLaneChannels; ++turn) {
      const int channel = first + turn * kLanes + LaneIndex();
      values[turn] = channel < narrow ? from[channel] : 0;
      largest = max(largest, MagnitudeBits(values[turn]));
    }
    const float scale = LatentScale(__uint_as_float(WarpReduce(largest, Largest())));
    if (LaneIndex() == 0) *reinterpret_cast<float*>(to + layout.ScaleOffset(first)) = scale;
#pragma unroll
    for (int turn = 0; turn < kLaneChannels; ++turn) {
      const int channel = first + turn * kLanes + LaneIndex();
      if (channel >= narrow) break;
      to[layout.CodeOffset(channel)] =
          std::byte{__nv_cvt_float_to_fp8(values[turn] / scale, __NV_SATFINITE, __NV_E4M3)};
    }
  }
  for (int channel = narrow + LaneIndex(); channel < format.width; channel += kLanes) {
    *reinterpret_cast<__nv_bfloat16*>(to + layout.WideOffset(channel)) =
        __float2bfloat16_rn(from[channel]);
  }
}

// Called by a whole warp.
__device__ void EncodeRow(Values from, LatentRowFormat format, std::byte* to) {
  if (format.is_microscaled()) {
    for (int group = LaneIndex(); group < format.groups(); group += kLanes) {
      MicroscaledRow(format).WriteGroup(from, group, to);
    }
    return;
  }
  if (format.encoding == Encoding::kFloat8) return EncodeFloat8Row(from, format, to);
  const auto value = [&](int channel) { return channel < format.width ? from[channel] : 0; };
  const auto encode = [&](int word) {
    if (format.encoding == Encoding::kFloat32) return __float_as_uint(value(word));
    return format.encoding == Encoding::kFloat16
               ? Float16Cache::ToOperands(value(2 * word), value(2 * word + 1))
               : Bfloat16Cache::ToOperands(value(2 * word), value(2 * word + 1));
  };
  const int words = static_cast<int>(format.bytes() / sizeof(uint32_t));
  for (int word = LaneIndex(); word < words; word += kLanes) {
    reinterpret_cast<uint32_t*>(to)[word] = encode(word);
  }
}

// Called by a whole warp.
__device__ void StoreRow(Rows rows, int row, SequenceBatch batch, const LatentCache& cache) {
  const SequenceRows* sequence = FindSequence(batch, row);
  if (sequence == nullptr) return;
  std::byte* to = FindRow(cache, sequence->table_offset, PositionOfRow(*sequence, row)).address();
  if (to != nullptr) EncodeRow(RowOf(rows, row), cache.format, to);
}

__global__ void StoreLatentsKernel(Rows rows, SequenceBatch batch, LatentCache cache) {
  if (WarpIndexInGrid() < rows.count) StoreRow(rows, WarpIndexInGrid(), batch, cache);
}

__global__ void EncodeLatentsKernel(Rows rows, LatentRowFormat format, std::byte* out) {
  const int row = WarpIndexInGrid();
  if (row < rows.count) EncodeRow(RowOf(rows, row), format, out + row * format.bytes());
}

// A warp takes a row's latent, or one of its query heads.
__global__ void RotateAndStoreLatentsKernel(LatentInputs in, SequenceBatch batch,
                                            LatentCache cache) {
  const int row = WarpIndexInGrid() / (1 + in.heads());
  const int head = WarpIndexInGrid() % (1 + in.heads()) - 1;
  if (row >= in.latents.count) return;
  const auto rotate = [&](Values channels, const TailRotation& rotation) {
    NormAndRotateHead(channels, rotation, rotation.head_size - in.factors.width,
                      in.factors.slice(row, 1));
  };
  if (head < 0) {
    rotate(RowOf(in.latents, row), in.latent_rotation);
    __syncwarp();
    return StoreRow(in.latents, row, batch, cache);
  }

  const int head_size = in.query_rotation.head_size;
  const Values query = RowOf(in.queries, row) + ptrdiff_t{head} * head_size;
  if (const Runs tails = in.query_tails; tails.data != nullptr) {
    const Values tail = Values{tails.data, tails.type} + (row * tails.outer + head * tails.inner);
    for (int channel = LaneIndex(); channel < in.factors.width; channel += kLanes) {
      query.Store(head_size - in.factors.width + channel, tail[channel]);
    }
    __syncwarp();
  }
  rotate(query, in.query_rotation);
}

// One channel of the entry whose own tokens begin at `start`.
__device__ float PoolChannel(Rows values, Rows gates, const Compressor& compressor,
                             const SequenceRows& sequence, int start, int channel) {
  const int ratio = compressor.entries.tokens_per_row;
  if (compressor.pooling == Pooling::kLast) {
    return FindToken(values, compressor.past_values, sequence, start + ratio - 1)[channel];
  }
  const int second_half = values.width - compressor.entries.format.width;
  const int first = second_half > 0 && start > 0 ? start - ratio : start;
  const auto column = [&](int position) { return channel + (position < start ? 0 : second_half); };
  const auto gate = [&](int position) {
    if (compressor.pooling == Pooling::kMean) return 0.0F;
    const float own = FindToken(gates, compressor.past_gates, sequence, position)[column(position)];
    if (compressor.position_bias == nullptr) return own;
    const float* bias = compressor.position_bias + ptrdiff_t{position % ratio} * gates.width;
    return own + __ldg(bias + column(position));
  };
  float largest = -kInfinity;
#pragma unroll 2
  for (int position = first; position < start + ratio; ++position) {
    largest = fmaxf(largest, gate(position));
  }
  float total = 0;
  float sum = 0;
#pragma unroll 2
  for (int position = first; position < start + ratio; ++position) {
    const float* token = FindToken(values, compressor.past_values, sequence, position);
    const float weight = expf(gate(position) - largest);
    total += weight;
    sum = fmaf(weight, token[column(position)], sum);
  }
  return sum / total;
}

constexpr int kMaxCompressThreads = 512;

// A block takes a row, and has work if that is the last token of an entry.
__global__ void __launch_bounds__(kMaxCompressThreads, 1)
    CompressKernel(Rows values, Rows gates, SequenceBatch batch, Compressor compressor) {
  const int row = static_cast<int>(blockIdx.x);
  const Values unrotated = RowOf(compressor.unrotated, row);
  for (int channel = ThreadIndex(); channel < compressor.unrotated.width;
       channel += ThreadCount()) {
    unrotated.Store(channel, 0);
  }
  const SequenceRows* found = FindSequence(batch, row);
  if (found == nullptr) return;
  const SequenceRows sequence = *found;
  const int ratio = compressor.entries.tokens_per_row;
  const int end = PositionOfRow(sequence, row) + 1;
  if (end % ratio != 0) return;
  const int start = end - ratio;
  std::byte* to = FindRow(compressor.entries, sequence.table_offset, start / ratio).address();
  if (to == nullptr) return;

  const int width = compressor.entries.format.width;
  auto* entry = reinterpret_cast<float*>(SharedMemory<std::byte>() + kCollectiveBytes);
  for (int channel = ThreadIndex(); channel < width; channel += ThreadCount()) {
    entry[channel] = PoolChannel(values, gates, compressor, sequence, start, channel);
  }
  const float squares = SumOfSquares({entry}, width, ThreadIndex(), ThreadCount());
  const float scale = NormScale(BlockReduce(squares, Sum()), width, compressor.norm.epsilon);
  for (int channel = ThreadIndex(); channel < width; channel += ThreadCount()) {
    const float* weights = compressor.norm.weight;
    if (weights != nullptr) entry[channel] = entry[channel] * scale * __ldg(weights + channel);
    if (compressor.unrotated.data != nullptr) unrotated.Store(channel, entry[channel]);
  }
  __syncthreads();

  for (int pair = ThreadIndex(); pair < compressor.rotary_pairs; pair += ThreadCount()) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(start) * compressor.inverse_frequencies[pair], &sine, &cosine);
    const int lower =
        compressor.rotates_start ? pair : width - 2 * (compressor.rotary_pairs - pair);
    const int upper = lower + (compressor.rotates_start ? compressor.rotary_pairs : 1);
    Rotate(entry[lower], entry[upper], cosine, sine);
  }
  __syncthreads();
  if (WarpIndex() == 0) EncodeRow({entry}, compressor.entries.format, to);
}

}  // namespace

void StoreLatents(cudaStream_t stream, Rows rows, SequenceBatch batch, const LatentCache& cache) {
  Launch(StoreLatentsKernel, WarpPerItem(rows.count), stream, rows, batch, cache);
}

void EncodeLatents(cudaStream_t stream, Rows rows, LatentRowFormat format, std::byte* out) {
  Launch(EncodeLatentsKernel, WarpPerItem(rows.count), stream, rows, format, out);
}

void RotateAndStoreLatents(cudaStream_t stream, const LatentInputs& inputs, SequenceBatch batch,
                           const LatentCache& cache) {
  Launch(RotateAndStoreLatentsKernel, WarpPerItem(inputs.latents.count * (1 + inputs.heads())),
         stream, inputs, batch, cache);
}

void Compress(cudaStream_t stream, Rows values, Rows gates, SequenceBatch batch,
              const Compressor& compressor) {
  const int width = compressor.entries.format.width;
  Launch(CompressKernel,
         {dim3(values.count), dim3(ThreadsFor(width, kMaxCompressThreads)),
          kCollectiveBytes + sizeof(float) * width},
         stream, values, gates, batch, compressor);
}

}  // namespace conclave::kernels::cuda
