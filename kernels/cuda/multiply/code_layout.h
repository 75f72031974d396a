// How a quantized matrix lies in GPU memory. weight_layout.h explains the terms.
//
// Whatever their width, a lane loads its codes in pieces of 16 bytes. Scales and zero points are
// [column group][row group], so that those of a strip share a sector.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "kernels/cuda/multiply/weight_layout.h"
#include "kernels/packed_sections.h"

namespace conclave::kernels::cuda {

static_assert(kRunColumns == kCodeRun, "a run has one scale");

// One step of a strip. Each width has:
//   kPieces                      that a lane loads
//   kStride                      from a step to the next
//   Offset(row, run, columns)    of a run, by its row in the strip and its place among the eight
//   RunInLane(chunk, half)       which of the runs in a lane's pieces that is
template <int kBits>
struct CodeStep;

// In the order in which warps load them: [strip][step][lane][chunk][first or second row].
template <>
struct CodeStep<4> {
  static constexpr int kPieces = 1;
  static constexpr int kStride = kStripRows * kStepColumns / 2;

  static constexpr int RunInLane(int chunk, int half) { return chunk * 2 + half; }
  static constexpr int Offset(int row, int run, int /*columns*/) {
    return (row % 8 * 4 + run % 4) * 16 + RunInLane(run / 4, row / 8) * kRunColumns / 2;
  }
};

// Row-major, so that cuBLASLt and CUTLASS can read FP8 where it lies. Within a step a lane's two
// runs are neighbours, and a library gets its activations in that order too.
template <>
struct CodeStep<8> {
  static constexpr int kPieces = 2;
  static constexpr int kStride = kStepColumns;

  static constexpr int RunInLane(int chunk, int half) { return half * 2 + chunk; }
  static constexpr int Offset(int row, int run, int columns) {
    return row * PaddedColumns(columns) + (run % 4 * 2 + run / 4) * kRunColumns;
  }
  // Of a column, within its row.
  static constexpr int Place(int column) {
    return column / kStepColumns * kStride + Offset(0, column % kStepColumns / kRunColumns, 0) +
           column % kRunColumns;
  }
};

constexpr size_t StripBytes(int bits, int columns) {
  return static_cast<size_t>(PaddedColumns(columns)) * (kStripRows * bits / 8);
}

// A row's scales all have the same place within a 32-bit word.
constexpr int PaddedRowGroups(const MatrixFormat& format) {
  return RoundUp(format.row_groups(), 4);
}

constexpr PackedSections SectionsOf(const MatrixFormat& format) {
  return {format,
          static_cast<size_t>(RoundUp(format.rows, kStripRows)) * PaddedColumns(format.columns),
          static_cast<size_t>(PaddedRowGroups(format)) * format.column_groups()};
}

using UploadPart = std::function<void(std::span<const std::byte> part, size_t offset)>;

// Hands over the packed matrix part by part. A part lasts only for the call.
void PackCodes(const HostMatrix& from, const UploadPart& upload);

}  // namespace conclave::kernels::cuda
