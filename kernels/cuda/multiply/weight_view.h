// A packed matrix, with what it takes to find and widen its scales worked out once. A block keeps
// its views in shared memory, since the multiplies have no registers to spare.
#pragma once

#include <cstdint>

#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/cuda/multiply/scale_widener.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// Which decoder a matrix gets. Most take every matrix of an encoding. The last five are faster, and
// take its usual groups.
enum class Decoding : uint8_t { kByEncoding, kFloat8, kSmallFloat8Blocks, kInt4, kMxfp4, kNvfp4 };

// One group's numbers, as they were loaded.
struct LoadedGroup {
  uint32_t scale_word;
  uint32_t zero;
};

struct WeightView : Matrix {
  const int32_t* input_order = nullptr;  // null unless it is permuted
  float unit = 1;                        // by which the decoder's sums are yet to be multiplied
  Decoding decoding = Decoding::kByEncoding;
  // The rest is only for a quantized matrix.
  const float* table = nullptr;
  const uint32_t* scales = nullptr;
  const uint8_t* zero_points = nullptr;
  uint32_t column_groups = 0;
  // 2^32 over a quarter of a group's columns, which divides exactly up to 2^18 columns.
  uint32_t group_reciprocal = 0;
  uint32_t scale_bytes = 0;
  uint32_t second_piece = 0;  // from a lane's first piece of 8-bit codes
  ScaleWidener widen;

  __device__ explicit WeightView(const Matrix& matrix) : Matrix(matrix) {
    if (!format.is_quantized()) return;
    const CodeSections sections = SectionsOf(format);
    if (format.group.is_permuted) {
      input_order = reinterpret_cast<const int32_t*>(data + sections.input_order);
    }
    table = reinterpret_cast<const float*>(data + sections.table);
    scales = reinterpret_cast<const uint32_t*>(data + sections.scales);
    zero_points = reinterpret_cast<const uint8_t*>(data + sections.zero_points);
    column_groups = format.column_groups();
    if (column_groups > 1) group_reciprocal = UINT32_MAX / (format.group.columns / 4) + 1;
    scale_bytes = BytesPerScale(format.group.scale_type);
    second_piece = CodeStep<8>::Offset(8, 0, format.columns);
    widen = ScaleWidener::For(format.group.scale_type);
    const auto groups_hold = [&](int columns) {
      return format.group.columns % columns == 0 || column_groups == 1;
    };
    if (format.encoding == Encoding::kFloat8 && groups_hold(kStepColumns)) {
      decoding = Decoding::kFloat8;
    } else if (format.encoding == Encoding::kInt4 && groups_hold(kChunkColumns)) {
      decoding = Decoding::kInt4;
    } else if (FoldsScales(format)) {
      const float folded_unit = __ldg(reinterpret_cast<const float*>(data + sections.folded_unit));
      if (folded_unit == 0) return;
      unit = folded_unit;
      decoding =
          format.group.scale_type == ScaleType::kExponent ? Decoding::kMxfp4 : Decoding::kNvfp4;
      if (format.encoding == Encoding::kFloat8) decoding = Decoding::kSmallFloat8Blocks;
    }
  }

  // Where a row's groups start. Rows and columns past the end repeat the last one.
  __device__ uint32_t RowGroup(int row) const {
    return FirstGroupPlace(static_cast<uint32_t>(min(row, format.rows - 1)) / format.group.rows,
                           column_groups);
  }

  template <typename Codes>
  __device__ LoadedGroup LoadGroup(uint32_t row_group, int column) const {
    const uint32_t column_group =
        min(__umulhi(static_cast<uint32_t>(column) / 4, group_reciprocal), column_groups - 1);
    const uint32_t index = column_group * kStripRows + row_group;
    const bool has_zero = Codes::kHasZero && format.group.has_zero_points;
    return {__ldg(scales + index * scale_bytes / 4),
            has_zero ? __ldg(zero_points + index) : 1U << (Codes::kBits - 1)};
  }

  __device__ float StoredScale(uint32_t row_group, LoadedGroup group) const {
    return widen(group.scale_word << (4 - scale_bytes - row_group * scale_bytes % 4) * 8);
  }
};

}  // namespace conclave::kernels::cuda
