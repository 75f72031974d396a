// Brings the tiles of an FP8 KV cache to the tensor cores. Blocks are copied to shared memory as
// they are, several tiles ahead, and a tile is decoded to bfloat16 when its turn comes.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cuda/attention/attention_tiles.h"
#include "kernels/cuda/attention/float8_cache.h"

namespace conclave::kernels::cuda {

// Two neighbouring bytes of `codes`, from byte 2 * pair on, times the scale and rounded once.
// Moved down by four bits, an E4M3 code is a bfloat16 of 2^-120 its value, even if it is subnormal.
__device__ inline uint32_t DecodeFloat8Pair(uint32_t codes, int pair, __nv_bfloat16 scale) {
  const uint32_t spread = __byte_perm(codes, 0, pair == 0 ? 0x1404 : 0x3424);
  uint32_t bits = (spread & 0x80008000U) | (spread >> 4 & 0x07F007F0U);
  __nv_bfloat162_raw raw;
  memcpy(&raw, &bits, sizeof(bits));
  const __nv_bfloat162 values = __hmul2(__nv_bfloat162(raw), __float2bfloat162_rn(0x1p120F));
  raw = __hmul2(values, __bfloat162bfloat162(scale));
  memcpy(&bits, &raw, sizeof(bits));
  return bits;
}

// It has the members of SixteenBitTiles.
template <typename Shape>
class Float8Tiles : public QueryTiles<Bfloat16Cache, Shape> {
  using Base = QueryTiles<Bfloat16Cache, Shape>;
  using Base::job_;
  using Base::task_;

  static_assert(Float8Block::kBlockTokens == kFragmentSize);
  static constexpr int kTileBlocks = kTileTokens / kFragmentSize;
  static constexpr int kSlotBytes = Float8BlockLayout{Shape::kChannels}.bytes();
  static constexpr size_t kSlotsOffset = Shape::OperandBytes(1);

 public:
  using Base::Base;
  using typename Base::Operands;

  static constexpr int kAhead = Shape::kStages;
  static constexpr size_t kBytes = kSlotsOffset + size_t{kAhead} * kTileBlocks * kSlotBytes;

  __device__ Operands keys(unsigned /*tile*/) const { return Operands().Step(Shape::kQueries); }
  __device__ Operands values(unsigned tile) const { return keys(tile).Step(kTileTokens); }

  __device__ void Fetch(int tile) const {
    if (tile * kTileTokens < task_.end) {
#pragma unroll 1
      for (int block = tile * kTileBlocks; block < (tile + 1) * kTileBlocks; ++block) Copy(block);
    }
    CommitCopies();
  }

  __device__ void Await(int tile) const {
    WaitForCopies<kAhead - 1>();
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < kTileBlocks; ++index) {
      Decode(tile * kTileBlocks + index, keys(tile).Step(index * kFragmentSize));
    }
    __syncthreads();
  }

 private:
  // `block` counts from the start of the sequence.
  __device__ Float8Block Slot(unsigned block) const {
    return {{job_.cache.head_size},
            SharedMemory<std::byte>() + kSlotsOffset + block % (kAhead * kTileBlocks) * kSlotBytes};
  }

  __device__ void Copy(int block) const {
    const int start = block * kFragmentSize;
    const bool any = this->FragmentInTask(start);
    const std::byte* from =
        any ? Float8Block::Find(job_.cache, task_.plan.rows.table_offset, task_.kv_head, start).data
            : job_.cache.pages;
    const Float8Block to = Slot(block);
#pragma unroll 1
    for (int byte = ThreadIndex() * kChunkBytes; byte < to.bytes();
         byte += Shape::kThreads * kChunkBytes) {
      CopyAsync16(to.data + byte, from + byte, any);
    }
  }

  // Every code decodes to something finite, so a scale of zero clears a position outside the task.
  __device__ void Decode(int block, Operands to) const {
    constexpr int kRowsAtOnce = Shape::kThreads / Operands::kPerRow;
    const Float8Block from = Slot(block);
    const int first_row = ThreadIndex() / Operands::kPerRow;
    const int chunk = ThreadIndex() % Operands::kPerRow;
    to = to.Step(first_row, chunk);
#pragma unroll 2
    for (int step = 0; step < kFragmentSize; step += kRowsAtOnce) {
      const bool valid = this->InTask(block * kFragmentSize + first_row + step);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int row = part * kFragmentSize + first_row + step;
        const __nv_bfloat16 scale = valid ? from.scale(row) : __ushort_as_bfloat16(0);
        const uint2 codes = LoadCodes(from, row, chunk);
        *reinterpret_cast<uint4*>(to.At(part * kTileTokens + step)) = {
            DecodeFloat8Pair(codes.x, 0, scale), DecodeFloat8Pair(codes.x, 1, scale),
            DecodeFloat8Pair(codes.y, 0, scale), DecodeFloat8Pair(codes.y, 1, scale)};
      }
    }
  }

  // Channels beyond the head are zeros.
  __device__ static uint2 LoadCodes(Float8Block from, int row, int chunk) {
    const uint16_t* pairs = from.pairs(row) + chunk * Operands::kPairs;
    const int channels = from.head_size - chunk * kChunkChannels;
    if (from.head_size % kChunkChannels == 0) {
      return channels > 0 ? *reinterpret_cast<const uint2*>(pairs) : uint2{0, 0};
    }
    const auto pair = [&](int index) -> uint32_t {
      return 2 * index < channels ? pairs[index] : 0;
    };
    return {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
  }
};

}  // namespace conclave::kernels::cuda
