// How weights lie in GPU memory.
//
// Plain floats are row-major at their stored width, each row padded with zeros to a whole number of
// steps. cuBLASLt reads that as it is, and loading is a plain copy. Quantized weights are in
// code_layout.h.
//
// A warp multiplies a strip of 16 weight rows, one step at a time. A step is two chunks of 32
// columns. Of each chunk, lane l holds the run of 8 columns at 8 * (l % 4), in the rows l / 4 and
// l / 4 + 8. That is not the order in which the instruction numbers its columns, but activations
// are permuted alike, so the products pair up, and every load is 16 bytes wide.
#pragma once

#include "base/arithmetic.h"
#include "base/matrix_format.h"

namespace conclave::kernels::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kStepColumns = 64;
inline constexpr int kChunkColumns = 32;
inline constexpr int kRunColumns = 8;
inline constexpr int kStepChunks = kStepColumns / kChunkColumns;

constexpr int PaddedColumns(int columns) { return RoundUp(columns, kStepColumns); }

// Of plain floats.
constexpr size_t PaddedRowBytes(const MatrixFormat& format) {
  return PaddedColumns(format.columns) * BytesPerValue(format.encoding);
}

}  // namespace conclave::kernels::cuda
