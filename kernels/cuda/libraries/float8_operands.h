// The activations of a library's FP8 multiply, which have a scale for each 128 columns. It reads a
// weight's codes and scales where they lie.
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

// Rounds `count` rows from `first` on into E4M3 codes, in the order of a weight's columns.
struct Quantizing {
  Rows in;  // with aligned runs
  int first = 0;
  int count = 0;
  const int32_t* end = nullptr;          // if not null, rows from *end on are left out
  const int32_t* source_rows = nullptr;  // if not null, row r is in.row(source_rows[r])
  std::byte* codes = nullptr;            // [count, in.width]
  ScaleGrid scales;
};
void Quantize(cudaStream_t stream, const Quantizing& job);

}  // namespace conclave::kernels::cuda
