#pragma once

#include "kernels/cpu/rounded_inputs.h"
#include "kernels/operands.h"

namespace conclave::cpu {

// One matrix product, in the form that all four kinds of projection reduce to. It has a row for
// each row of `projection.out`.
struct MultiplyJob {
  Rows in;
  const int32_t* source_rows = nullptr;  // which rows of `in` to take
  int first_row = 0;                     // without those, they are taken in order from this one
  Projection projection;
  const GatedMatrix* gated = nullptr;  // if set, the projection's weight is its `up`
  // All the rows of `in`, one after another. Null if they may not be rounded, or no weight suits.
  const RoundedBlock* rounded = nullptr;

  int source_of(int row) const {
    return source_rows != nullptr ? source_rows[row] : first_row + row;
  }
};

}  // namespace conclave::cpu
