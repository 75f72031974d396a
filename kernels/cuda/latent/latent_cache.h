// How MLA's latent rows lie in the KV cache, and how they reach the tensor cores.
//
// A page is its rows end to end. A row of plain floats is padded with zeros. An FP8 row has its
// wide channels, then its codes, and at its very end the scales. A microscaled one is the same on
// every device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/latent_operations.h"
#include "kernels/microscaled_row.h"

namespace conclave::kernels::cuda {

// The position of a row that the sequence holds.
constexpr int PositionOfRow(const SequenceRows& sequence, int row) {
  return sequence.first_position + row - sequence.first_row;
}

// It is not yet an address, so that the load of its page can stay in flight.
struct RowPlace {
  std::byte* in_first_page = nullptr;
  uint32_t page_bytes = 0;
  int32_t page = -1;

  // Null for a row that is not kept.
  __device__ std::byte* address() const {
    return page < 0 ? nullptr : in_first_page + static_cast<size_t>(page) * page_bytes;
  }
};

__device__ inline RowPlace FindRow(const LatentCache& cache, int table_offset, unsigned row) {
  const auto page_rows = static_cast<unsigned>(cache.page_rows);
  const auto row_bytes = static_cast<uint32_t>(cache.format.bytes());
  const int32_t* pages = cache.page_table + ptrdiff_t{table_offset} * cache.pages_per_block;
  return {cache.pages + size_t{row % page_rows} * row_bytes, page_rows * row_bytes,
          __ldg(pages + row / page_rows)};
}

__device__ inline const std::byte* AddressOfLane(const std::byte* own, int lane) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes only numbers.
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
}

// A row of a float32 cache, or null if it is not kept.
__device__ inline float* FindFloats(const LatentCache& cache, const SequenceRows& sequence,
                                    int row) {
  return reinterpret_cast<float*>(FindRow(cache, sequence.table_offset, row).address());
}

// A token's row: from the step if it is there, and else from what earlier steps have stored.
__device__ inline const float* FindToken(Rows step, const LatentCache& past,
                                         const SequenceRows& sequence, int position) {
  const int index = position - sequence.first_position;
  return index >= 0 ? step.row(sequence.first_row + index) : FindFloats(past, sequence, position);
}

class Float8Layout {
 public:
  __device__ explicit Float8Layout(LatentRowFormat format)
      : format_(format),
        narrow_(format.width - format.wide_channels),
        wide_(format.wide_channels),
        scales_(static_cast<int>(
            format.bytes() - sizeof(float) * DivideRoundingUp(narrow_, kLatentScaleChannels))) {}

  __device__ int narrow_channels() const { return narrow_; }

  // Where a channel's bytes start within the row.
  __device__ int WideOffset(int channel) const { return 2 * (channel - narrow_); }
  __device__ int CodeOffset(int channel) const { return 2 * wide_ + channel; }
  __device__ int ScaleOffset(int channel) const {
    return scales_ + channel / kLatentScaleChannels * static_cast<int>(sizeof(float));
  }

  // The chunk that starts at `channel`, as bfloat16, which holds it exactly. Beyond the row it is
  // zeros. The row may be in global or shared memory.
  __device__ uint4 DecodeChunk(const std::byte* row, int channel) const {
    if (format_.is_microscaled()) return DecodeMicroscaled(row, channel);
    if ((narrow_ | wide_) % kChunkChannels != 0) return DecodeOneByOne(row, channel);
    if (channel >= narrow_ + wide_) return {};
    if (channel >= narrow_) return *reinterpret_cast<const uint4*>(row + WideOffset(channel));
    return DecodeBytes(row + CodeOffset(channel), Scale(row, channel));
  }

 private:
  __device__ static uint4 DecodeBytes(const std::byte* from, float scale) {
    const uint2 codes = *reinterpret_cast<const uint2*>(from);
    const auto pair = [scale](uint32_t word, int first) {
      return RoundPair(Float8Codes::Widen(word, first, 0) * scale,
                       Float8Codes::Widen(word, first + 1, 0) * scale);
    };
    return {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
  }

  // The codes of a row's last group are zeros beyond its end.
  __device__ uint4 DecodeMicroscaled(const std::byte* row, int channel) const {
    if (channel >= format_.width) return {};
    const MicroscaledRow layout(format_);
    const float scale =
        layout.Scale(row, format_.group_channels() == 16 ? channel / 16 : channel / 32);
    if (layout.has_bytes()) return DecodeBytes(row + channel, scale * Float8Codes::kUnit);
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(row + channel / 2);
    // Moved to the low end of a float16's exponent, a code is its value over 2^14.
    const auto value = [codes, unit = scale * 0x1p14F](int index) {
      const uint32_t code = codes >> 4 * index;
      const auto half = static_cast<uint16_t>((code & 7) << 9 | (code & 8) << 12);
      return __half2float(__ushort_as_half(half)) * unit;
    };
    const auto pair = [&](int first) { return RoundPair(value(first), value(first + 1)); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ float Scale(const std::byte* row, int channel) const {
    return *reinterpret_cast<const float*>(row + ScaleOffset(channel)) * Float8Codes::kUnit;
  }

  __device__ float Value(const std::byte* row, int channel) const {
    if (channel >= narrow_ + wide_) return 0;
    if (channel >= narrow_) {
      return __bfloat162float(*reinterpret_cast<const __nv_bfloat16*>(row + WideOffset(channel)));
    }
    const auto code = static_cast<uint32_t>(row[CodeOffset(channel)]);
    return Float8Codes::Widen(code, 0, 0) * Scale(row, channel);
  }

  __device__ uint4 DecodeOneByOne(const std::byte* row, int first) const {
    uint4 chunk{};
#pragma unroll 1
    for (int channel = first; channel < first + kChunkChannels; channel += 2) {
      chunk = {chunk.y, chunk.z, chunk.w, RoundPair(Value(row, channel), Value(row, channel + 1))};
    }
    return chunk;
  }

  LatentRowFormat format_;
  int narrow_;
  int wide_;
  int scales_;
};

// Two neighbouring channels of a head as operands, with zeros beyond its end.
template <typename Codec>
__device__ uint32_t LoadOperandPair(Values head, int width, int channel) {
  return Codec::ToOperands(channel < width ? head[channel] : 0,
                           channel + 1 < width ? head[channel + 1] : 0);
}

}  // namespace conclave::kernels::cuda
