// What one position of one layer takes in the KV cache.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/encoding.h"

namespace conclave {

// In FP8 each head's key, and its value, has a bfloat16 scale, which is chosen as it is written.
// Heads of the size that FlashInfer takes leave room to store that as float32, which it reads.
constexpr size_t CacheScaleBytes(int head_size) {
  return head_size == 128 ? sizeof(float) : sizeof(uint16_t);
}

// One head's key, or its value.
constexpr size_t CachedHeadBytes(Encoding encoding, int head_size) {
  const size_t scale_bytes = encoding == Encoding::kFloat8 ? CacheScaleBytes(head_size) : 0;
  return BytesPerValue(encoding) * head_size + scale_bytes;
}

// GQA: the keys and values of all heads.
constexpr size_t GroupedRowBytes(Encoding encoding, int kv_heads, int head_size) {
  return CachedHeadBytes(encoding, head_size) * 2 * kv_heads;
}

// In an FP8 row, this many channels share a float32 scale, which LatentScale chooses as the row is
// written.
inline constexpr int kLatentScaleChannels = 128;

// The formats in which DeepSeek V4.1 was trained to cache. Each group of channels has a scale of
// one byte; kernels/microscaled_row.h has the arithmetic.
enum class Microscaling : uint8_t {
  kNone,
  kMxfp8,  // E4M3, and a power of two for every 32
  kMxfp4,  // E2M1, and a power of two for every 32
  kNvfp4,  // E2M1, and an E4M3 scale for every 16
};

// MLA: one row that is both key and value for every head.
struct LatentRowFormat {
  Encoding encoding = Encoding::kFloat32;  // a plain float, or kFloat8
  int width = 0;
  // In an FP8 row the last channels stay bfloat16: rotary ones lose too much as FP8.
  int wide_channels = 0;
  // Only under kFloat8, in place of that encoding's usual scales and wide channels.
  Microscaling microscaling = Microscaling::kNone;

  constexpr bool is_microscaled() const { return microscaling != Microscaling::kNone; }
  // These three are for a microscaled row, which has the codes of whole groups and then the scales.
  constexpr int group_channels() const { return microscaling == Microscaling::kNvfp4 ? 16 : 32; }
  constexpr int group_bytes() const {
    return microscaling == Microscaling::kMxfp8 ? group_channels() : group_channels() / 2;
  }
  constexpr int groups() const {
    return microscaling == Microscaling::kNvfp4 ? DivideRoundingUp(width, 16)
                                                : DivideRoundingUp(width, 32);
  }

  // A multiple of 16, so that a device may align its rows. MXFP4 is only for an indexer's keys,
  // which are read a word at a time.
  constexpr size_t bytes() const {
    if (is_microscaled()) {
      const int used = groups() * (group_bytes() + 1);
      return microscaling == Microscaling::kMxfp4 ? RoundUp(used, 4) : RoundUp(used, 16);
    }
    const size_t narrow = width - wide_channels;
    const size_t scales = DivideRoundingUp(narrow, kLatentScaleChannels);
    return RoundUp(encoding == Encoding::kFloat8
                       ? narrow + sizeof(float) * scales + size_t{2} * wide_channels
                       : BytesPerValue(encoding) * width,
                   16);
  }

  bool operator==(const LatentRowFormat&) const = default;
};

// A linear recurrence saves its state after every so many tokens. A step starts from the last state
// that was saved, and replays the tokens since.
inline constexpr int kTokensPerState = 16;

}  // namespace conclave
