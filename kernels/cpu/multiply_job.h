// A multiply as the CPU's threads share it out, and its inputs where they are rounded to integers.
#pragma once

#include <array>
#include <cstdint>

#include "base/matrix_format.h"
#include "kernels/operands.h"

namespace conclave::kernels::cpu {

inline constexpr int kRoundedColumns = 32;
inline constexpr int kHalfBlockColumns = kRoundedColumns / 2;

// Part of one row. Input i stands for scale * codes[i], and the largest has a code of ±127. If an
// input is not finite, neither is the scale.
struct RoundedBlock {
  std::array<int8_t, kRoundedColumns> codes;
  float scale;
  // Of the rounded inputs in each half, and in both. A weight's zero point is multiplied by these.
  std::array<float, 2> half_sums;
  float sum;
};

// Whether the matrix's groups line up with such blocks. Codes of a table also need WholeTable.
constexpr bool SuitsRoundedInputs(const MatrixFormat& format) {
  const int least_group =
      format.encoding == Encoding::kTable4 ? kHalfBlockColumns : kRoundedColumns;
  return BitsPerValue(format.encoding) == 4 && format.columns % kRoundedColumns == 0 &&
         format.group.rows == 1 &&
         (format.group.columns % least_group == 0 || format.column_groups() == 1);
}

// A table whose entries are small multiples of one number, as FP4's are: entry i is
// unit * (steps[i] - kZero).
struct WholeTable {
  static constexpr int kZero = 12;

  std::array<uint8_t, 16> steps;
  float unit;  // 0 for a table that is not of this kind, such as NF4's
};

// One matrix product, in the form that all four kinds of projection reduce to. It has a row for
// each row of `projection.out`.
struct MultiplyJob {
  Rows in;
  const int32_t* source_rows = nullptr;  // which rows of `in` to take
  int first_row = 0;                     // without those, they are taken in order from this one
  Projection projection;
  const GatedMatrix* gated = nullptr;  // if set, the projection's weight is its `up`
  const float* gate_biases = nullptr;  // for both of its products, as in ExpertGroups; or null
  // All the rows of `in`, one after another. Null if they may not be rounded, or no weight suits.
  const RoundedBlock* rounded = nullptr;

  int source_of(int row) const {
    return source_rows != nullptr ? source_rows[row] : first_row + row;
  }
};

}  // namespace conclave::kernels::cpu
