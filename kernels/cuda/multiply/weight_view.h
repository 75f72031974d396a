// A packed matrix, with what it takes to find and widen its scales worked out once. A block keeps
// its views in shared memory, since the multiplies have no registers to spare.
#pragma once

#include <cstdint>

#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// Every type of scale becomes a float32 by the same few instructions, so that its type costs no
// branch: its fields are moved into place, and a multiply corrects the exponent's bias.
struct alignas(16) ScaleWidener {
  int shift = 0;
  uint32_t mask = 0xFFFFFFFF;
  uint32_t least = 0;
  float factor = 1;

  static constexpr ScaleWidener For(ScaleType type) {
    if (type == ScaleType::kBfloat16) return {.mask = 0xFFFF0000};
    if (type == ScaleType::kFloat16) return {.shift = 3, .mask = 0x8FFFE000, .factor = 0x1p112F};
    if (type == ScaleType::kFloat8) return {.shift = 4, .mask = 0x87F00000, .factor = 0x1p120F};
    // The least of these, 2^-127, is subnormal.
    if (type == ScaleType::kExponent) return {.shift = 1, .mask = 0x7F800000, .least = 1 << 22};
    return {};
  }

  // The scale is at the top of the word, and any bits may lie below it.
  __device__ float operator()(uint32_t word) const {
    const auto moved = static_cast<uint32_t>(static_cast<int32_t>(word) >> shift);
    return __fmul_rn(__uint_as_float(max(moved & mask, least)), factor);
  }
};

// One group's numbers, as they were loaded.
struct LoadedGroup {
  uint32_t scale_word;
  uint32_t zero;
};

struct WeightView : Matrix {
  const int32_t* input_order = nullptr;  // null unless it is permuted
  // The rest is only for a quantized matrix.
  const float* table = nullptr;
  const uint32_t* scales = nullptr;
  const uint8_t* zero_points = nullptr;
  uint32_t column_group_stride = 0;
  uint32_t scale_bytes = 0;
  uint32_t second_piece = 0;  // from a lane's first piece of 8-bit codes
  ScaleWidener widen;

  __device__ explicit WeightView(const Matrix& matrix) : Matrix(matrix) {
    if (!format.is_quantized()) return;
    const PackedSections sections = SectionsOf(format);
    if (format.group.is_permuted) {
      input_order = reinterpret_cast<const int32_t*>(data + sections.input_order);
    }
    table = reinterpret_cast<const float*>(data + sections.table);
    scales = reinterpret_cast<const uint32_t*>(data + sections.scales);
    zero_points = reinterpret_cast<const uint8_t*>(data + sections.zero_points);
    column_group_stride = PaddedRowGroups(format);
    scale_bytes = BytesPerScale(format.group.scale_type);
    second_piece = CodeStep<8>::Offset(8, 0, format.columns);
    widen = ScaleWidener::For(format.group.scale_type);
  }

  // Rows and columns past the end repeat the last one.
  __device__ uint32_t RowGroup(int row) const {
    return static_cast<uint32_t>(min(row, format.rows - 1)) / format.group.rows;
  }

  template <typename Codes>
  __device__ LoadedGroup LoadGroup(uint32_t row_group, int column) const {
    const uint32_t column_group =
        static_cast<uint32_t>(min(column, format.columns - 1)) / format.group.columns;
    const uint32_t index = column_group * column_group_stride + row_group;
    const bool has_zero = Codes::kHasZero && format.group.has_zero_points;
    return {__ldg(scales + index * scale_bytes / 4),
            has_zero ? __ldg(zero_points + index) : 1U << (Codes::kBits - 1)};
  }

  __device__ float StoredScale(uint32_t row_group, LoadedGroup group) const {
    return widen(group.scale_word << (4 - scale_bytes - row_group * scale_bytes % 4) * 8);
  }

  template <typename Codes>
  __device__ float Scale(uint32_t row_group, LoadedGroup group) const {
    const float scale = StoredScale(row_group, group);
    return Codes::kUnit == 1 ? scale : __fmul_rn(scale, Codes::kUnit);
  }
};

}  // namespace conclave::kernels::cuda
