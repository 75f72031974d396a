// The decoder of quantized weights. It multiplies code and scale in float32, as the CPU does, and
// rounds that to bfloat16. weight_decoders.h says what a decoder is.
//
// Each kind of `Codes` is built from the matrix, and has:
//   kBits                      of a code
//   kUnit                      the power of two that its results are yet to be multiplied by
//   kHasZero                   whether it reads `zero`
//   Widen(word, index, zero)   the word's code at `index`, as a float
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/cuda/multiply/fragments.h"
#include "kernels/cuda/multiply/weight_view.h"

namespace conclave::kernels::cuda {

// A byte at the bottom of 2^23 adds its value to it, which spares a slow conversion.
template <int kWidth>
struct IntegerCodes {
  static constexpr int kBits = kWidth;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZero = true;

  __device__ explicit IntegerCodes(const WeightView& /*matrix*/) {}

  __device__ static float Widen(uint32_t word, int index, uint32_t zero) {
    constexpr uint32_t kBias = 0x4B000000;
    const uint32_t bytes = kBits == 8 ? word : word >> (index % 2 * 4) & 0x0F0F0F0FU;
    return __fsub_rn(__uint_as_float(__byte_perm(bytes, kBias, 0x7440 + index * kBits / 8)),
                     __uint_as_float(kBias | zero));
  }
};

// Moved down by one bit, an E4M3 code is a float16 of 1/256 its value, even if it is subnormal.
struct Float8Codes {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 256;
  static constexpr bool kHasZero = false;

  __device__ explicit Float8Codes(const WeightView& /*matrix*/) {}

  __device__ static float Widen(uint32_t word, int index, uint32_t /*zero*/) {
    const uint32_t codes = index % 2 == 0 ? word << 8 : word;
    const uint32_t pair = (codes & 0x80008000U) | (codes >> 1 & 0x3F803F80U);
    return __half2float(__ushort_as_half(static_cast<uint16_t>(pair >> (index / 2 * 16))));
  }
};

// The warp holds the table twice over, so a shuffle needs no mask to look a code up.
class TableCodes {
 public:
  static constexpr int kBits = 4;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZero = false;

  __device__ explicit TableCodes(const WeightView& matrix)
      : entry_(__ldg(matrix.table + threadIdx.x % 16)) {}

  __device__ float Widen(uint32_t word, int index, uint32_t /*zero*/) const {
    return __shfl_sync(0xFFFFFFFFU, entry_, static_cast<int>(word >> 4 * index));
  }

 private:
  float entry_;
};

template <typename Codes>
class CodeDecoder {
  using Step = CodeStep<Codes::kBits>;
  static constexpr int kWordCodes = 32 / Codes::kBits;

 public:
  static constexpr int kPieces = Step::kPieces;
  static constexpr int kTerms = 1;
  static constexpr bool kQuantized = true;

  struct Scales {
    LoadedGroup runs[kStepChunks][2];
  };

  // Strips past the end repeat the last one. Nothing reads their products.
  __device__ CodeDecoder(const WeightView& matrix, int first_row)
      : matrix_(matrix),
        codes_(matrix),
        row_groups_{matrix.RowGroup(first_row + FragmentRow()),
                    matrix.RowGroup(first_row + 8 + FragmentRow())},
        pieces_(Strip(matrix, min(first_row, matrix.format.rows - 1)) +
                Step::Offset(FragmentRow(), FragmentRun(), matrix.format.columns)) {}

  __device__ void Advance(int steps) { pieces_ += steps * Step::kStride; }

  __device__ const uint4* Address(int ahead, int piece) const {
    return reinterpret_cast<const uint4*>(pieces_ + ahead * Step::kStride +
                                          piece * matrix_.second_piece);
  }

  __device__ Scales LoadScales(int step) const {
    Scales scales;
#pragma unroll
    for (int run = 0; run < 2 * kStepChunks; ++run) {
      scales.runs[run / 2][run % 2] = matrix_.LoadGroup<Codes>(
          row_groups_[run % 2],
          step * kStepColumns + run / 2 * kChunkColumns + FragmentRun() * kRunColumns);
    }
    return scales;
  }

  __device__ WeightRun<kTerms> Decode(const auto& pieces, const Scales& scales, int chunk,
                                      int half) const {
    const int first_word = Step::RunInLane(chunk, half) * kRunColumns / kWordCodes;
    const uint4 piece = pieces[first_word / 4];
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    const LoadedGroup group = scales.runs[chunk][half];
    const float scale = matrix_.Scale<Codes>(row_groups_[half], group);
    const auto weight = [&](int index) {
      const uint32_t word = words[first_word % 4 + index / kWordCodes];
      return __fmul_rn(codes_.Widen(word, index % kWordCodes, group.zero), scale);
    };
    WeightRun<kTerms> run;
#pragma unroll
    for (int pair = 0; pair < kRunColumns / 2; ++pair) {
      run.pairs[0][pair] = RoundPair(weight(2 * pair), weight(2 * pair + 1));
    }
    return run;
  }

  __device__ static float Value(const WeightView& matrix, int row, int column) {
    const std::byte* run =
        Strip(matrix, row) + column / kStepColumns * Step::kStride +
        Step::Offset(row % kStripRows, column % kStepColumns / kRunColumns, matrix.format.columns);
    const uint32_t word = reinterpret_cast<const uint32_t*>(run)[column % kRunColumns / kWordCodes];
    const uint32_t row_group = matrix.RowGroup(row);
    const LoadedGroup group = matrix.LoadGroup<Codes>(row_group, column);
    const float code =
        Codes(matrix).Widen(word >> column % kWordCodes * Codes::kBits, 0, group.zero);
    return __fmul_rn(code, matrix.Scale<Codes>(row_group, group));
  }

 private:
  __device__ static const std::byte* Strip(const WeightView& matrix, int row) {
    return matrix.data + row / kStripRows * StripBytes(Codes::kBits, matrix.format.columns);
  }

  const WeightView& matrix_;
  Codes codes_;
  uint32_t row_groups_[2];
  const std::byte* pieces_;
};

}  // namespace conclave::kernels::cuda
