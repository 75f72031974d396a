#pragma once

#include "kernels/cuda/libraries/float8_operands.h"
#include "kernels/cuda/multiply/code_decoders.h"
#include "kernels/cuda/runtime/collectives.h"

namespace conclave::kernels::cuda {

// What WidenScales does, for the threads of one block to call.
__device__ inline void WidenBlockScales(const Matrix& weight, ScaleGrid out) {
  const WeightView view(weight);
  const int count = DivideRoundingUp(weight.format.rows, kScaleBlock) * out.row_stride;
  for (int index = ThreadIndex(); index < count; index += ThreadCount()) {
    const int row = index / out.row_stride;
    const int block = index % out.row_stride;
    const uint32_t row_group = view.RowGroup(row * kScaleBlock);
    const LoadedGroup group = view.LoadGroup<Float8Codes>(row_group, block * kScaleBlock);
    out.at(row, block) =
        block * kScaleBlock < weight.format.columns ? view.StoredScale(row_group, group) : 0;
  }
}

}  // namespace conclave::kernels::cuda
