// The decoders of plain floats, which lose no bit. weight_decoders.h says what a decoder is.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/multiply/fragments.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// Each term takes the leading 8 bits of what the earlier ones left. Truncating cannot overflow.
template <int kTerms>
__device__ void SplitPair(float first, float second, int pair, WeightRun<kTerms>& run) {
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    const uint32_t first_bits = __float_as_uint(first) & 0xFFFF0000U;
    const uint32_t second_bits = __float_as_uint(second) & 0xFFFF0000U;
    run.pairs[term][pair] = first_bits >> 16 | second_bits;
    first -= __uint_as_float(first_bits);
    second -= __uint_as_float(second_bits);
  }
}

// The addressing that the plain floats share.
template <typename Stored>
class RowMajorStrip : public DecoderDefaults {
 public:
  static constexpr int kRunPieces = kRunColumns * sizeof(Stored) / sizeof(uint4);
  static constexpr int kPieces = kStepChunks * 2 * kRunPieces;

  struct Scales {};

  // Rows past the end repeat the last one. Nothing reads their products.
  __device__ RowMajorStrip(const Matrix& matrix, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + half * 8 + FragmentRow(), matrix.format.rows - 1);
      runs_[half] = Row(matrix, row) + FragmentRun() * kRunColumns;
    }
  }

  __device__ void Advance(int steps) {
    runs_[0] += steps * kStepColumns;
    runs_[1] += steps * kStepColumns;
  }

  __device__ const uint4* Address(int ahead, int piece) const {
    const int run = piece / kRunPieces;
    const Stored* start = runs_[run % 2] + ahead * kStepColumns + run / 2 * kChunkColumns;
    return reinterpret_cast<const uint4*>(start) + piece % kRunPieces;
  }

  __device__ static Scales LoadScales(int /*step*/) { return {}; }
  __device__ static Scales ScalesAt(Scales /*loaded*/, int /*ahead*/, int /*span*/) { return {}; }

 protected:
  __device__ static int FirstPiece(int chunk, int half) { return (chunk * 2 + half) * kRunPieces; }

  __device__ static const Stored* Row(const Matrix& matrix, int64_t row) {
    return reinterpret_cast<const Stored*>(matrix.data) +
           row * PaddedColumns(matrix.format.columns);
  }

 private:
  const Stored* runs_[2];
};

struct Bfloat16Decoder : RowMajorStrip<uint16_t> {
  static constexpr bool kIsUsual = true;
  using RowMajorStrip::RowMajorStrip;

  __device__ static WeightRun<kTerms> Decode(const auto& pieces, Scales /*scales*/, int chunk,
                                             int half) {
    const uint4 piece = pieces[FirstPiece(chunk, half)];
    return {{{piece.x, piece.y, piece.z, piece.w}}};
  }

  __device__ static float Value(const Matrix& matrix, int row, int column) {
    return __uint_as_float(uint32_t{Row(matrix, row)[column]} << 16);
  }
};

// A float16 multiply would be one instruction, but would overflow on activations above 65504.
struct Float16Decoder : RowMajorStrip<uint16_t> {
  static constexpr int kTerms = 2;
  using RowMajorStrip::RowMajorStrip;

  __device__ static WeightRun<kTerms> Decode(const auto& pieces, Scales /*scales*/, int chunk,
                                             int half) {
    const uint4 piece = pieces[FirstPiece(chunk, half)];
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    WeightRun<kTerms> run;
#pragma unroll
    for (int pair = 0; pair < kRunColumns / 2; ++pair) {
      SplitPair(WidenHalf(words[pair] & 0xFFFFU), WidenHalf(words[pair] >> 16), pair, run);
    }
    return run;
  }

  __device__ static float Value(const Matrix& matrix, int row, int column) {
    return WidenHalf(Row(matrix, row)[column]);
  }

 private:
  __device__ static float WidenHalf(uint32_t bits) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  }
};

struct Float32Decoder : RowMajorStrip<float> {
  static constexpr int kTerms = 3;
  using RowMajorStrip::RowMajorStrip;

  __device__ static WeightRun<kTerms> Decode(const auto& pieces, Scales /*scales*/, int chunk,
                                             int half) {
    WeightRun<kTerms> run;
#pragma unroll
    for (int part = 0; part < kRunPieces; ++part) {
      const uint4 piece = pieces[FirstPiece(chunk, half) + part];
      SplitPair(__uint_as_float(piece.x), __uint_as_float(piece.y), 2 * part, run);
      SplitPair(__uint_as_float(piece.z), __uint_as_float(piece.w), 2 * part + 1, run);
    }
    return run;
  }

  __device__ static float Value(const Matrix& matrix, int row, int column) {
    return Row(matrix, row)[column];
  }
};

}  // namespace conclave::kernels::cuda
