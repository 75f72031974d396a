// The formats of experts that a GPU's libraries can multiply.
#pragma once

#include <cstdint>

#include "base/matrix_format.h"
#include "kernels/block_float8.h"

namespace conclave::kernels {

enum class ExpertFormat : uint8_t {
  kOther,
  kBlockFloat8,
  kBfloat16,
  kMxfp4,
  kFourBit,  // any other 4 bits: INT4, NVFP4, NF4
};

constexpr ExpertFormat ExpertFormatOf(const MatrixFormat& format) {
  if (IsBlockFloat8(format)) return ExpertFormat::kBlockFloat8;
  if (format.rows <= 0 || format.rows % 16 != 0 || format.columns <= 0 ||
      format.columns % kScaleBlock != 0 || format.group.is_permuted) {
    return ExpertFormat::kOther;
  }
  if (format.encoding == Encoding::kBfloat16) return ExpertFormat::kBfloat16;
  if (BitsPerValue(format.encoding) != 4) return ExpertFormat::kOther;
  const bool is_mxfp4 =
      format.encoding == Encoding::kTable4 && format.group.scale_type == ScaleType::kExponent;
  return is_mxfp4 ? ExpertFormat::kMxfp4 : ExpertFormat::kFourBit;
}

// What a GPU's host knows of a table of experts, which it cannot read.
struct HeldExperts {
  ExpertFormat format = ExpertFormat::kOther;  // of all their matrices
  int count = 0;                               // at most so many have slots

  constexpr void Add(const MatrixFormat& gate, const MatrixFormat& up, const MatrixFormat& down) {
    if (count++ == 0) format = ExpertFormatOf(gate);
    for (const MatrixFormat* each : {&gate, &up, &down}) {
      if (ExpertFormatOf(*each) != format) format = ExpertFormat::kOther;
    }
  }
};

}  // namespace conclave::kernels
