// Writes a step's keys and values to the cache.
#include <algorithm>

#include "base/narrow_float.h"
#include "kernels/cache_scales.h"
#include "kernels/cpu/attention/attention_layout.h"
#include "kernels/cpu/operations.h"

namespace conclave::kernels::cpu {
namespace {

float KeepFloat32(float value) { return value; }

// Highway's conversions will not do here: its bfloat16 truncates rather than rounds.
template <auto Narrow>
void WriteHeadAs(const float* key, const float* value, int head_size, CacheBlock block, int token) {
  using Stored = decltype(Narrow(0));
  Stored* keys = reinterpret_cast<Stored*>(block.keys) + token;
  Stored* values = reinterpret_cast<Stored*>(block.values) + token * head_size;
  for (int channel = 0; channel < head_size; ++channel) {
    keys[channel * kBlockTokens] = Narrow(key[channel]);
    values[channel] = Narrow(value[channel]);
  }
}

// Returns the scale.
uint16_t Quantize(std::span<const float> channels, std::byte* codes, size_t stride) {
  uint32_t largest = 0;
  for (const float channel : channels) largest = std::max(largest, MagnitudeBits(channel));
  const float scale = CacheScale(largest);
  for (size_t index = 0; index < channels.size(); ++index) {
    codes[index * stride] = std::byte{FloatToFloat8(channels[index] / scale)};
  }
  return FloatToBfloat16(scale);
}

void WriteFloat8Head(const float* key, const float* value, int head_size, CacheBlock block,
                     int token) {
  uint16_t* scales = reinterpret_cast<uint16_t*>(block.scales) + token;
  scales[0] = Quantize(std::span(key, head_size), block.keys + token, kBlockTokens);
  scales[kBlockTokens] = Quantize(std::span(value, head_size), block.values + token * head_size, 1);
}

auto HeadWriter(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFloat8:
      return &WriteFloat8Head;
    case Encoding::kBfloat16:
      return &WriteHeadAs<FloatToBfloat16>;
    case Encoding::kFloat16:
      return &WriteHeadAs<FloatToFloat16>;
    default:
      return &WriteHeadAs<KeepFloat32>;
  }
}

}  // namespace

// Threads take a head each: neighbouring rows share the cache lines of their keys.
void CpuDevice::StoreKeysAndValues(Rows keys, Rows values, SequenceBatch batch,
                                   const PagedCache& cache) {
  const auto write_head = HeadWriter(cache.encoding);
  pool_.ForEach(cache.kv_heads, int64_t{8} * keys.count * cache.head_size, [&](int head) {
    const int channel = head * cache.head_size;
    for (const SequenceRows& sequence : std::span(batch.sequences, batch.count)) {
      for (int index = 0; index < sequence.row_count; ++index) {
        const int row = sequence.first_row + index;
        const int position = sequence.first_position + index;
        write_head(keys.row(row) + channel, values.row(row) + channel, cache.head_size,
                   FindBlock(cache, sequence, head, position), position % kBlockTokens);
      }
    }
  });
}

}  // namespace conclave::kernels::cpu
