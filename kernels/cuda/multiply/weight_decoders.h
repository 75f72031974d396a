// Turns packed weights into operands for the tensor cores. Each encoding is one decoder, and
// WithDecoder is the only place that lists them. weight_layout.h explains the terms.
//
// A decoder is built by each lane from a WeightView and the strip's first row, at step 0. It has:
//   kPieces                       how many 16-byte pieces a lane loads in a step
//   kTerms                        how many bfloat16 numbers stand for a weight
//   kQuantized                    whether it has work to do, and may be permuted
//   Advance(steps)                moves on
//   Address(ahead, piece)         where a piece is, so many steps ahead
//   LoadScales(step)              the lane's Scales at any step, counted from 0 and even past the
//                                 end. Nothing waits for the loads before Decode
//   Decode(pieces, scales, chunk, half)
//                                 the terms of the lane's run in its first or second row, from
//                                 anything that gives a step's pieces by index
//   Value(matrix, row, column)    one weight, unrounded, for look-ups
// The whole warp calls Decode and Value together.
#pragma once

#include <type_traits>

#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/multiply/float_decoders.h"

namespace conclave::kernels::cuda {

// Calls `use` with a std::type_identity of the encoding's decoder. The choice is made on the
// device, because that is where a table of experts says how each is encoded.
template <typename Use>
__device__ __forceinline__ void WithDecoder(Encoding encoding, Use use) {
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

}  // namespace conclave::kernels::cuda
