// The decoder of any quantized weights. It multiplies code and scale in float32, as the CPU does,
// and rounds that to bfloat16. weight_decoders.h says what a decoder is.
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
    const int shift = CodeStep<kBits>::Shift(index);
    const uint32_t bytes = kBits == 8 ? word : word >> shift % 8 & 0x0F0F0F0FU;
    return __fsub_rn(__uint_as_float(__byte_perm(bytes, kBias, 0x7440 + shift / 8)),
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
    return __shfl_sync(0xFFFFFFFFU, entry_, static_cast<int>(word >> CodeStep<4>::Shift(index)));
  }

 private:
  float entry_;
};

// The addressing that the decoders of codes share.
template <int kBits>
class CodeStrip : public DecoderDefaults {
 public:
  using Step = CodeStep<kBits>;
  static constexpr int kPieces = Step::kPieces;

  // Strips past the end repeat the last one. Nothing reads their products.
  __device__ CodeStrip(const WeightView& matrix, int first_row)
      : pieces_(Strip(matrix, min(first_row, matrix.format.rows - 1)) +
                Step::Offset(FragmentRow(), FragmentRun(), matrix.format.columns)),
        second_piece_(matrix.second_piece) {}

  __device__ void Advance(int steps) { pieces_ += steps * Step::kStride; }

  __device__ const uint4* Address(int ahead, int piece) const {
    return reinterpret_cast<const uint4*>(pieces_ + piece * second_piece_ + ahead * Step::kStride);
  }

 protected:
  static constexpr int kWordCodes = 32 / kBits;

  // The word that holds a column of one of the lane's runs.
  __device__ static uint32_t Word(const auto& pieces, int chunk, int half, int column) {
    const int word = (Step::RunInLane(chunk, half) * kRunColumns + column) / kWordCodes;
    const uint4 piece = pieces[word / 4];
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    return words[word % 4];
  }

  __device__ static WeightRun<1> RunOf(auto pair_at) {
    return {{{pair_at(0), pair_at(2), pair_at(4), pair_at(6)}}};
  }

  __device__ static const std::byte* Strip(const WeightView& matrix, int row) {
    return matrix.data + row / kStripRows * StripBytes(kBits, matrix.format.columns);
  }

 private:
  const std::byte* pieces_;
  uint32_t second_piece_;
};

// The groups of a lane's two rows, in one span.
struct LoadedGroups {
  LoadedGroup rows[2];
};

// Finds the groups of a lane's two rows, whatever their shape and the type of their scales.
template <typename Codes>
class GroupReader {
 public:
  __device__ GroupReader(const WeightView& matrix, int first_row)
      : matrix_(matrix),
        row_groups_{matrix.RowGroup(first_row + FragmentRow()),
                    matrix.RowGroup(first_row + 8 + FragmentRow())} {}

  __device__ LoadedGroups Load(int column) const {
    return {{matrix_.LoadGroup<Codes>(row_groups_[0], column),
             matrix_.LoadGroup<Codes>(row_groups_[1], column)}};
  }

  __device__ float Scale(const LoadedGroups& groups, int half) const {
    return matrix_.StoredScale(row_groups_[half], groups.rows[half]);
  }

 private:
  const WeightView& matrix_;
  uint32_t row_groups_[2];
};

template <typename Codes>
class CodeDecoder : public CodeStrip<Codes::kBits> {
  using Base = CodeStrip<Codes::kBits>;
  using Base::kWordCodes;

 public:
  struct Scales {
    LoadedGroups chunks[kStepChunks];
  };

  __device__ CodeDecoder(const WeightView& matrix, int first_row)
      : Base(matrix, first_row), codes_(matrix), groups_(matrix, first_row) {}

  __device__ Scales LoadScales(int step) const {
    const int column = step * kStepColumns + FragmentRun() * kRunColumns;
    return {{groups_.Load(column), groups_.Load(column + kChunkColumns)}};
  }

  __device__ static LoadedGroups ScalesAt(const Scales& loaded, int /*ahead*/, int span) {
    return loaded.chunks[span];
  }

  __device__ WeightRun<1> Decode(const auto& pieces, const LoadedGroups& groups, int chunk,
                                 int half) const {
    const float scale = __fmul_rn(groups_.Scale(groups, half), Codes::kUnit);
    const auto weight = [&](int column) {
      const uint32_t word = Base::Word(pieces, chunk, half, column);
      return __fmul_rn(codes_.Widen(word, column % kWordCodes, groups.rows[half].zero), scale);
    };
    return Base::RunOf([&](int column) { return RoundPair(weight(column), weight(column + 1)); });
  }

  __device__ static float Value(const WeightView& matrix, int row, int column) {
    using Step = CodeStep<Codes::kBits>;
    const std::byte* run =
        Base::Strip(matrix, row) + column / kStepColumns * Step::kStride +
        Step::Offset(row % kStripRows, column % kStepColumns / kRunColumns, matrix.format.columns);
    const uint32_t word = reinterpret_cast<const uint32_t*>(run)[column % kRunColumns / kWordCodes];
    const uint32_t row_group = matrix.RowGroup(row);
    const LoadedGroup group = matrix.LoadGroup<Codes>(row_group, column);
    const float code = Codes(matrix).Widen(word >> Step::Shift(column % kWordCodes), 0, group.zero);
    return __fmul_rn(code, __fmul_rn(matrix.StoredScale(row_group, group), Codes::kUnit));
  }

 private:
  Codes codes_;
  GroupReader<Codes> groups_;
};

}  // namespace conclave::kernels::cuda
