// Attention hides a position from a query by a weight of zero, through which a value that is not
// finite would still come as NaN. A score is replaced instead, so the key carries the damage.
#include <cuda_fp8.h>

#include <limits>

#include "kernels/cache_scales.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/attention/float8_cache.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// One head of one row, which a warp stores.
struct Head {
  const float2* key;
  const float2* value;
  int table_offset;
  int index;
  int position;
};

template <typename Codec>
struct SixteenBitWriter {
  __device__ static void Write(const Head& head, const PagedCache& cache) {
    typename Codec::Pair* to = FindKey<Codec>(cache, head.table_offset, head.index, head.position);
#pragma unroll 2
    for (int pair = LaneIndex(); pair < cache.head_size / 2; pair += kLanes) {
      const float2 key_pair = __ldg(head.key + pair);
      const float2 value_pair = __ldg(head.value + pair);
      const typename Codec::Pair stored = Codec::Encode(value_pair.x, value_pair.y);
      const bool finite = Codec::IsFinite(stored);
      to[pair] = Codec::Encode(finite ? key_pair.x : kNan, key_pair.y);
      to[PairsToValue(cache) + pair] = finite ? stored : Codec::Encode(0, 0);
    }
  }
};

struct Float8Writer {
  __device__ static void Write(const Head& head, const PagedCache& cache) {
    const auto block = Float8Block::Find(cache, head.table_offset, head.index, head.position);
    const int key_row = head.position % Float8Block::kBlockTokens;
    const int value_row = Float8Block::kBlockTokens + key_row;
    const float key_scale = Quantize(head.key, cache.head_size / 2, block.pairs(key_row));
    const float value_scale = Quantize(head.value, cache.head_size / 2, block.pairs(value_row));
    if (LaneIndex() != 0) return;
    block.scale(key_row) = __float2bfloat16(isnan(value_scale) ? kNan : key_scale);
    block.scale(value_row) = __float2bfloat16(isnan(value_scale) ? 0 : value_scale);
  }

  // Returns the scale.
  __device__ static float Quantize(const float2* from, int pairs, uint16_t* to) {
    uint32_t largest = 0;
    for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
      const float2 channels = __ldg(from + pair);
      largest = max(largest, max(MagnitudeBits(channels.x), MagnitudeBits(channels.y)));
    }
    const float scale = CacheScale(WarpReduce(largest, Largest()));
    for (int pair = LaneIndex(); pair < pairs; pair += kLanes) {
      const float2 channels = __ldg(from + pair);
      to[pair] = __nv_cvt_float2_to_fp8x2({channels.x / scale, channels.y / scale}, __NV_SATFINITE,
                                          __NV_E4M3);
    }
    return scale;
  }
};

template <typename Writer>
__global__ void StoreKernel(Rows keys, Rows values, SequenceBatch batch, PagedCache cache) {
  const int row = WarpIndexInGrid() / cache.kv_heads;
  const int head = WarpIndexInGrid() % cache.kv_heads;
  const SequenceRows* sequence = row < keys.count ? FindSequence(batch, row) : nullptr;
  if (sequence == nullptr) return;
  Writer::Write({.key = reinterpret_cast<const float2*>(keys.row(row) + head * cache.head_size),
                 .value = reinterpret_cast<const float2*>(values.row(row) + head * cache.head_size),
                 .table_offset = sequence->table_offset,
                 .index = head,
                 .position = sequence->first_position + row - sequence->first_row},
                cache);
}

}  // namespace

void StoreKeysAndValues(cudaStream_t stream, Rows keys, Rows values, SequenceBatch batch,
                        const PagedCache& cache) {
  if (cache.head_size % 2 != 0) return;
  const auto launch = [&](auto kernel) {
    Launch(kernel, WarpPerItem(keys.count * cache.kv_heads), stream, keys, values, batch, cache);
  };
  if (cache.encoding == Encoding::kFloat8) return launch(StoreKernel<Float8Writer>);
  VisitCacheCodec(cache.encoding,
                  [&]<typename Codec>(Codec) { launch(StoreKernel<SixteenBitWriter<Codec>>); });
}

}  // namespace conclave::kernels::cuda
