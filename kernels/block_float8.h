// The FP8 weights that a GPU's libraries can multiply.
#pragma once

#include "base/matrix_format.h"

namespace conclave::kernels {

inline constexpr int kScaleBlock = 128;

// Its groups must be made of whole blocks of kScaleBlock rows and columns.
constexpr bool IsBlockFloat8(const MatrixFormat& format) {
  return format.encoding == Encoding::kFloat8 && !format.group.is_permuted && format.rows > 0 &&
         format.rows % 16 == 0 && format.columns > 0 && format.columns % kScaleBlock == 0 &&
         (format.group.rows % kScaleBlock == 0 || format.row_groups() == 1) &&
         (format.group.columns % kScaleBlock == 0 || format.column_groups() == 1);
}

}  // namespace conclave::kernels
