// Copies a multiply's activations into the type that a library takes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/block_float8.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// The scale of a row and a block of columns is at row * row_stride + block * block_stride.
struct ScaleGrid {
  float* data = nullptr;
  int row_stride = 0;
  int block_stride = 0;

  constexpr float& at(int row, int block) const {
    return data[int64_t{row} * row_stride + int64_t{block} * block_stride];
  }
};

// They become [count, in.width].
struct RowsToStage {
  Rows in;  // with aligned runs
  int count = 0;
  const int32_t* bounds = nullptr;       // if not null, only rows bounds[0] up to bounds[1]
  const int32_t* source_rows = nullptr;  // if not null, row r is in.row(source_rows[r])
};

// E4M3 codes in the order of an FP8 weight's columns, with a scale for each kScaleBlock.
void StageAsFloat8(cudaStream_t stream, const RowsToStage& job, std::byte* codes, ScaleGrid scales);
void StageAsBfloat16(cudaStream_t stream, const RowsToStage& job, std::byte* to);

}  // namespace conclave::kernels::cuda
