// The decoders of the usual quantized weights. They make two codes at a time into bfloat16, and
// round nothing: a scale that would not fit multiplies the sums instead. weight_decoders.h says
// what a decoder is.
#pragma once

#include <cstdint>

#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

// 2^exponent twice, in bfloat16.
constexpr uint32_t PowerPair(int exponent) { return 0x00800080U * (127 + exponent); }
inline constexpr uint32_t kNegativeZeros = 0x80008000;
inline constexpr uint32_t kMinus128Pair = PowerPair(7) | kNegativeZeros;

__device__ inline uint32_t MultiplyPair(uint32_t pair, uint32_t factors, int which = 0) {
  return MultiplyAddPair(pair, factors, kNegativeZeros, which);
}

// For groups of whole spans. The four lanes that have the same rows each fetch one step's scales.
template <typename Codes, int kChunks>
class SumScalingDecoder : public CodeStrip<Codes::kBits> {
 public:
  static constexpr int kSpanChunks = kChunks;
  static constexpr int kScaleSteps = 4;
  static constexpr bool kScalesSums = true;
  static constexpr bool kIsUsual = true;

  struct Scales {
    LoadedGroups spans[kStepChunks / kSpanChunks];
  };
  struct SpanScales {
    float of_sums[2];
    uint32_t offsets;  // -(128 + zero point) for each row, in bfloat16
  };
  struct WideScales {
    SpanScales spans[kStepChunks / kSpanChunks];
  };

  __device__ SumScalingDecoder(const WeightView& matrix, int first_row)
      : CodeStrip<Codes::kBits>(matrix, first_row), groups_(matrix, first_row) {}

  __device__ Scales LoadScales(int step) const {
    Scales scales;
#pragma unroll
    for (int span = 0; span < kStepChunks / kSpanChunks; ++span) {
      scales.spans[span] =
          groups_.Load((step + FragmentRun()) * kStepColumns + span * kChunkColumns);
    }
    return scales;
  }

  __device__ WideScales Widen(const Scales& loaded) const {
    WideScales wide;
#pragma unroll
    for (int span = 0; span < kStepChunks / kSpanChunks; ++span) {
      const LoadedGroups& groups = loaded.spans[span];
      wide.spans[span] = {{groups_.Scale(groups, 0), groups_.Scale(groups, 1)},
                          groups.rows[0].zero | groups.rows[1].zero << 16 | kMinus128Pair};
    }
    return wide;
  }

  __device__ static SpanScales ScalesAt(const WideScales& wide, int ahead, int span) {
    const auto fetch = [ahead](auto own) {
      return __shfl_sync(kAllLanes, own, ahead, kScaleSteps);
    };
    const SpanScales& own = wide.spans[span];
    return {{fetch(own.of_sums[0]), fetch(own.of_sums[1])},
            Codes::kHasZero ? fetch(own.offsets) : 0};
  }

 private:
  GroupReader<Codes> groups_;
};

// With its fields moved into place, an E4M3 code is a bfloat16 of 2^-120 its value, even if it is
// subnormal. The low half of `factor` multiplies that.
__device__ inline uint32_t WidenFloat8Pair(uint32_t word, int column, uint32_t factor) {
  return MultiplyPair(ExtendBytePair(word, column / 2 % 2) << 4 & 0x87F087F0, factor);
}

struct Float8Decoder : SumScalingDecoder<Float8Codes, kStepChunks> {
  using SumScalingDecoder::SumScalingDecoder;

  __device__ static WeightRun<1> Decode(const auto& pieces, const SpanScales& /*scales*/, int chunk,
                                        int half) {
    return RunOf([&](int column) {
      return WidenFloat8Pair(Word(pieces, chunk, half, column), column,
                             PowerPair(kFloat8Shortfall));
    });
  }
};

// A scale that is a power of two joins the factor that widens a code, and so costs nothing.
class SmallFloat8BlockDecoder : public CodeStrip<8> {
 public:
  static constexpr bool kIsUsual = true;

  struct Scales {
    uint32_t chunks[kStepChunks];
  };

  __device__ SmallFloat8BlockDecoder(const WeightView& matrix, int first_row)
      : CodeStrip(matrix, first_row),
        scales_(reinterpret_cast<const uint8_t*>(matrix.scales) + matrix.RowGroup(first_row)) {}

  __device__ Scales LoadScales(int step) const {
    const uint8_t* first = scales_ + ptrdiff_t{step} * kStepChunks * kStripRows;
    return {{__ldg(first), __ldg(first + kStripRows)}};
  }

  __device__ static uint32_t ScalesAt(const Scales& loaded, int /*ahead*/, int span) {
    return loaded.chunks[span] * 0x80 + PowerPair(kFloat8Shortfall - 127);
  }

  __device__ static WeightRun<1> Decode(const auto& pieces, uint32_t scale, int chunk, int half) {
    return RunOf([&](int column) {
      return WidenFloat8Pair(Word(pieces, chunk, half, column), column, scale);
    });
  }

 private:
  const uint8_t* scales_;
};

// A code at the bottom of a bfloat16 128 adds its value to it.
struct Int4Decoder : SumScalingDecoder<IntegerCodes<4>, 1> {
  using SumScalingDecoder::SumScalingDecoder;

  __device__ static WeightRun<1> Decode(const auto& pieces, const SpanScales& scales, int chunk,
                                        int half) {
    return RunOf([&](int column) {
      const uint32_t codes = Word(pieces, chunk, half, column) >> Step::Shift(column);
      return MultiplyAddPair(MaskAndSet(codes, 0x000F000F, PowerPair(7)), PowerPair(0),
                             scales.offsets, half);
    });
  }
};

// With its fields moved into place, an E2M1 code is a bfloat16 of 2^-126 its value. Its product
// with either type of scale has at most 6 bits. Weights below 2^-94 may be taken for zero.
template <ScaleType kScaleType>
class Float4Decoder : public CodeStrip<4> {
  static constexpr bool kHasExponents = kScaleType == ScaleType::kExponent;
  static constexpr int kGroupColumns = kHasExponents ? 32 : 16;
  // From a chunk's pair of scales to the next one's.
  static constexpr int kChunkStride = kChunkColumns / kGroupColumns * kStripRows / 2;

 public:
  static constexpr bool kIsUsual = true;

  // A byte for each of the lane's rows.
  struct Scales {
    uint32_t chunks[kStepChunks];
  };

  __device__ Float4Decoder(const WeightView& matrix, int first_row)
      : CodeStrip(matrix, first_row),
        scales_(reinterpret_cast<const uint16_t*>(matrix.scales) +
                matrix.RowGroup(first_row + FragmentRow()) / 2 +
                FragmentRun() * kRunColumns / kGroupColumns * kStripRows / 2) {}

  __device__ Scales LoadScales(int step) const {
    const uint16_t* first = scales_ + ptrdiff_t{step} * kStepChunks * kChunkStride;
    return {{__ldg(first), __ldg(first + kChunkStride)}};
  }

  // Both rows' scales, times 2^(126 - kFloat4Headroom).
  __device__ static uint32_t ScalesAt(const Scales& loaded, int /*ahead*/, int span) {
    constexpr int kExponent = 126 - kFloat4Headroom;
    const uint32_t bytes = __byte_perm(loaded.chunks[span], 0, 0x4140);
    if (kHasExponents) return bytes * 0x80 + PowerPair(kExponent - 127);
    return MultiplyPair(MultiplyPair(bytes << 4, PowerPair(kFloat8Shortfall)),
                        PowerPair(kExponent));
  }

  __device__ static WeightRun<1> Decode(const auto& pieces, uint32_t scales, int chunk, int half) {
    return RunOf([&](int column) {
      const int shift = Step::Shift(column);
      const uint32_t codes = Word(pieces, chunk, half, column) >> shift / 8 * 8 & 0x000F000FU
                                                                                      << shift % 8;
      // One multiply copies a code to where its sign belongs, and to where the rest does.
      return MultiplyPair(codes * (0x1040 >> shift % 8) & 0x81C081C0, scales, half);
    });
  }

 private:
  const uint16_t* scales_;
};

}  // namespace conclave::kernels::cuda
