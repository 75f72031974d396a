// How a quantized matrix lies in GPU memory. weight_layout.h explains the terms.
//
// Whatever their width, a lane loads its codes in pieces of 16 bytes. Scales and zero points are
// [band of 16 row groups][column group][row group], so that a strip reads its own in one sweep.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "kernels/block_float8.h"
#include "kernels/cuda/multiply/weight_layout.h"
#include "kernels/packed_sections.h"

namespace conclave::kernels::cuda {

static_assert(kRunColumns == kCodeRun, "a run has one scale");

// One step of a strip. Each width has:
//   kPieces                      that a lane loads
//   kStride                      from a step to the next
//   Offset(row, run, columns)    of a run, by its row in the strip and its place among the eight
//   RunInLane(chunk, half)       which of the runs in a lane's pieces that is
//   Shift(index)                 of a code, by its index among those of its 32-bit word
template <int kBits>
struct CodeStep;

// In the order in which warps load them: [strip][step][lane][chunk][first or second row].
// A run's even columns are in the low half of its word, so that one mask takes two neighbours.
template <>
struct CodeStep<4> {
  static constexpr int kPieces = 1;
  static constexpr int kStride = kStripRows * kStepColumns / 2;

  static constexpr int RunInLane(int chunk, int half) { return chunk * 2 + half; }
  static constexpr int Shift(int index) { return index % 2 * 16 + index / 2 * 4; }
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
  static constexpr int Shift(int index) { return index * 8; }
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

// The place of a row group's first scale. Each next one is kStripRows further on. Groups that are 8
// apart are neighbours, since a lane has those rows.
constexpr unsigned FirstGroupPlace(unsigned row_group, unsigned column_groups) {
  return row_group / kStripRows * column_groups * kStripRows + row_group % 8 * 2 +
         row_group % kStripRows / 8;
}

constexpr size_t PaddedGroups(const MatrixFormat& format) {
  return static_cast<size_t>(RoundUp(format.row_groups(), kStripRows)) * format.column_groups();
}

// Whether a matrix has the groups of MXFP4 or NVFP4. Its table may yet be another.
constexpr bool HasFloat4Groups(const MatrixFormat& format) {
  const Grouping& group = format.group;
  return format.encoding == Encoding::kTable4 && format.columns % kStepColumns == 0 &&
         group.rows == 1 &&
         ((group.scale_type == ScaleType::kExponent && group.columns == 32) ||
          (group.scale_type == ScaleType::kFloat8 && group.columns == 16));
}

// Whether a matrix is FP8 with a power of two for each chunk of a strip, as in DeepSeek V4.1.
constexpr bool HasSmallFloat8Blocks(const MatrixFormat& format) {
  const Grouping& group = format.group;
  return format.encoding == Encoding::kFloat8 && format.columns % kStepColumns == 0 &&
         group.rows % kStripRows == 0 && group.columns == kChunkColumns &&
         group.scale_type == ScaleType::kExponent;
}

// Their decoders multiply codes by scales in bfloat16, which not every matrix's values allow.
constexpr bool FoldsScales(const MatrixFormat& format) {
  return HasFloat4Groups(format) || HasSmallFloat8Blocks(format);
}

// An E4M3 code in the fields of a bfloat16 is smaller than its value by 2 to this power.
inline constexpr int kFloat8Shortfall = 120;

// The decoders of FP4 give weights that are smaller by 2 to this power, and by the table's own
// factor. That leaves room for scales of up to 2 to the next power.
inline constexpr int kFloat4Headroom = 32;

// The common sections, then what packing works out once for the multiplies.
struct CodeSections : PackedSections {
  // If FoldsScales, the float32 by which the sums of those decoders must be multiplied, or 0 if
  // they cannot decode this matrix.
  size_t folded_unit;
  // If IsBlockFloat8, a float32 scale for each [block of rows][block of columns]. CUTLASS wants
  // them dense, and cuBLASLt wants each row padded to a multiple of 4.
  size_t block_scales;
  size_t padded_block_scales;

  constexpr explicit CodeSections(const MatrixFormat& format)
      : PackedSections(
            format,
            static_cast<size_t>(RoundUp(format.rows, kStripRows)) * PaddedColumns(format.columns),
            PaddedGroups(format)),
        folded_unit(RoundUp(end, kAlignment)),
        block_scales(folded_unit),
        padded_block_scales(folded_unit) {
    if (FoldsScales(format)) end = folded_unit + sizeof(float);
    if (!IsBlockFloat8(format)) return;
    const size_t bytes = sizeof(float) * DivideRoundingUp(format.rows, kScaleBlock) *
                         RoundUp(format.columns / kScaleBlock, 4);
    padded_block_scales += bytes;
    end = padded_block_scales + bytes;
  }
};

constexpr CodeSections SectionsOf(const MatrixFormat& format) { return CodeSections(format); }

using UploadPart = std::function<void(std::span<const std::byte> part, size_t offset)>;

// Hands over the packed matrix part by part. A part lasts only for the call.
void PackCodes(const HostMatrix& from, const UploadPart& upload);

}  // namespace conclave::kernels::cuda
