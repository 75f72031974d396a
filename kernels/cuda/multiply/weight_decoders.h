// Turns packed weights into operands for the tensor cores. This is the only place that lists the
// decoders. weight_layout.h explains the terms.
//
// A decoder is built by each lane from a WeightView and the strip's first row, at step 0. It has:
//   kPieces                       how many 16-byte pieces a lane loads in a step
//   kTerms                        how many bfloat16 numbers stand for a weight
//   kSpanChunks                   how many chunks make a span, which is decoded in one go
//   kScaleSteps                   how many steps one LoadScales serves
//   kScalesSums                   whether a span's sums are yet to be multiplied by `of_sums`
//   kIsUsual                      whether it is worth the time to compile loops of its own
//   Advance(steps)                moves on
//   Address(ahead, piece)         where a piece is, so many steps ahead
//   LoadScales(step)              the lane's Scales from any step of the matrix on, counted from 0.
//                                 Nothing waits for the loads before Widen
//   Widen(scales)                 them as ScalesAt takes them
//   ScalesAt(wide, ahead, span)   those of one span, so many steps on
//   Decode(pieces, scales, chunk, half)
//                                 the terms of the lane's run in its first or second row, from
//                                 anything that gives a step's pieces by index
//   Value(matrix, row, column)    one weight, unrounded, for look-ups. Only general decoders have
//   it
// The whole warp calls the last three together.
#pragma once

#include <type_traits>

#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/multiply/float_decoders.h"
#include "kernels/cuda/multiply/pair_decoders.h"

namespace conclave::kernels::cuda {

// Calls `use` with a std::type_identity of the decoder that takes every matrix of an encoding.
template <typename Use>
__device__ __forceinline__ void WithGeneralDecoder(Encoding encoding, Use use) {
  switch (encoding) {
    case Encoding::kBfloat16:
      return use(std::type_identity<Bfloat16Decoder>{});
    case Encoding::kFloat16:
      return use(std::type_identity<Float16Decoder>{});
    case Encoding::kFloat32:
      return use(std::type_identity<Float32Decoder>{});
    case Encoding::kFloat8:
      return use(std::type_identity<CodeDecoder<Float8Codes>>{});
    case Encoding::kInt8:
      return use(std::type_identity<CodeDecoder<IntegerCodes<8>>>{});
    case Encoding::kInt4:
      return use(std::type_identity<CodeDecoder<IntegerCodes<4>>>{});
    case Encoding::kTable4:
      return use(std::type_identity<CodeDecoder<TableCodes>>{});
  }
}

// Likewise, with the fastest decoder for a matrix. The choice is made on the device, because that
// is where a table of experts says how each is encoded.
template <typename Use>
__device__ __forceinline__ void WithDecoder(const WeightView& matrix, Use use) {
  switch (matrix.decoding) {
    case Decoding::kByEncoding:
      return WithGeneralDecoder(matrix.format.encoding, use);
    case Decoding::kFloat8:
      return use(std::type_identity<Float8Decoder>{});
    case Decoding::kSmallFloat8Blocks:
      return use(std::type_identity<SmallFloat8BlockDecoder>{});
    case Decoding::kInt4:
      return use(std::type_identity<Int4Decoder>{});
    case Decoding::kMxfp4:
      return use(std::type_identity<Float4Decoder<ScaleType::kExponent>>{});
    case Decoding::kNvfp4:
      return use(std::type_identity<Float4Decoder<ScaleType::kFloat8>>{});
  }
}

}  // namespace conclave::kernels::cuda
