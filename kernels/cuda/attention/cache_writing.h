// Norms and rotates a step's queries and keys, and stores its keys and values, a warp to a head.
//
// Attention hides a position from a query by a weight of zero, through which a value that is not
// finite would still come as NaN. A score is replaced instead, so the key carries the damage.
#pragma once

#include <cuda_fp8.h>

#include <limits>

#include "kernels/cache_scales.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/attention/float8_cache.h"
#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/runtime/collectives.h"

namespace conclave::kernels::cuda {

// One key head of one row.
struct HeadToStore {
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

  Values key;
  Values value;
  int table_offset;
  int index;
  int position;

  template <typename Codec>
  __device__ void WriteSixteenBits(const PagedCache& cache) const {
    typename Codec::Pair* to = FindKey<Codec>(cache, table_offset, index, position);
#pragma unroll 2
    for (int pair = LaneIndex(); pair < cache.head_size / 2; pair += kLanes) {
      const float2 key_pair = key.Pair(pair);
      const float2 value_pair = value.Pair(pair);
      const typename Codec::Pair stored = Codec::Encode(value_pair.x, value_pair.y);
      const bool finite = Codec::IsFinite(stored);
      to[pair] = Codec::Encode(finite ? key_pair.x : kNan, key_pair.y);
      to[PairsToValue(cache) + pair] = finite ? stored : Codec::Encode(0, 0);
    }
  }

  __device__ void WriteFloat8(const PagedCache& cache) const {
    const auto block = Float8Block::Find(cache, table_offset, index, position);
    const int key_row = position % Float8Block::kBlockTokens;
    const int value_row = Float8Block::kBlockTokens + key_row;
    const float key_scale = Quantize(key, cache.head_size / 2, block.pairs(key_row));
    const float value_scale = Quantize(value, cache.head_size / 2, block.pairs(value_row));
    if (LaneIndex() != 0) return;
    block.SetScale(key_row, isnan(value_scale) ? kNan : key_scale);
    block.SetScale(value_row, isnan(value_scale) ? 0 : value_scale);
  }

  // Returns the scale.
  __device__ static float Quantize(Values from, int pairs, uint16_t* to) {
    uint32_t largest = 0;
    for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
      const float2 channels = from.Pair(pair);
      largest = max(largest, max(MagnitudeBits(channels.x), MagnitudeBits(channels.y)));
    }
    const float scale = CacheScale(WarpReduce(largest, Largest()));
    for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
      const float2 channels = from.Pair(pair);
      to[pair] = __nv_cvt_float2_to_fp8x2({channels.x / scale, channels.y / scale}, __NV_SATFINITE,
                                          __NV_E4M3);
    }
    return scale;
  }
};

// Called by a whole warp, for an `index` below job.heads(). A row's key heads come first, since
// they take the longest.
__device__ inline void RotateAndStoreHead(const RotateAndStoreJob& job, int index) {
  const GqaInputs& in = job.inputs;
  const PagedCache& cache = job.cache;
  const int row = index / job.heads_of_a_row();
  const int head = index % job.heads_of_a_row();
  const bool is_key = head < cache.kv_heads;
  const Values channels = is_key
                              ? RowOf(in.keys, row) + head * cache.head_size
                              : RowOf(in.queries, row) + (head - cache.kv_heads) * cache.head_size;
  NormAndRotateHead(channels,
                    HeadRotation(cache.head_size, is_key ? in.key_norm : in.query_norm, in.pairing),
                    /*first_rotary=*/0, in.factors.slice(row, 1));
  if (!is_key) return;

  const SequenceRows* sequence = FindSequence(job.batch, row);
  __syncwarp();
  if (sequence == nullptr) return;
  const HeadToStore stored{.key = channels,
                           .value = RowOf(in.values, row) + head * cache.head_size,
                           .table_offset = sequence->table_offset,
                           .index = head,
                           .position = sequence->first_position + row - sequence->first_row};
  if (cache.encoding == Encoding::kFloat8) stored.WriteFloat8(cache);
  if (cache.encoding == Encoding::kBfloat16) stored.WriteSixteenBits<Bfloat16Cache>(cache);
  if (cache.encoding == Encoding::kFloat16) stored.WriteSixteenBits<Float16Cache>(cache);
}

}  // namespace conclave::kernels::cuda
