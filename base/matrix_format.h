// The shape and encoding of a weight, and its layout between a checkpoint and a device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "base/encoding.h"

namespace conclave {

// The codes of a row are padded to a multiple of this many, and a group is a multiple of it wide.
inline constexpr int kCodeRun = 8;

// Which codes share a scale, in a quantized matrix. Groups at the far edges may be short.
struct Grouping {
  int rows = 0;
  int columns = 0;
  ScaleType scale_type = ScaleType::kFloat32;
  bool has_zero_points = false;  // for integer codes; without them, the zero is 2^(bits - 1)
  bool is_permuted = false;      // whether the columns are in another order than the inputs

  bool operator==(const Grouping&) const = default;
};

// A weight that maps `columns` inputs to `rows` outputs.
struct MatrixFormat {
  Encoding encoding = Encoding::kFloat32;
  int rows = 0;
  int columns = 0;
  Grouping group = {};  // left as it is for plain floats

  constexpr bool is_quantized() const { return IsQuantized(encoding); }
  constexpr size_t row_bytes() const {
    const size_t padded = is_quantized() ? RoundUp(columns, kCodeRun) : columns;
    return padded * BitsPerValue(encoding) / 8;
  }
  constexpr size_t value_bytes() const { return row_bytes() * rows; }

  // These two are only for a quantized matrix.
  constexpr int row_groups() const { return DivideRoundingUp(rows, group.rows); }
  constexpr int column_groups() const { return DivideRoundingUp(columns, group.columns); }

  constexpr size_t groups() const {
    return is_quantized() ? static_cast<size_t>(row_groups()) * column_groups() : 0;
  }
  // Of the values, scales, zero points and input order together.
  constexpr size_t bytes() const {
    return value_bytes() +
           groups() * (BytesPerScale(group.scale_type) + (group.has_zero_points ? 1 : 0)) +
           (group.is_permuted ? sizeof(int32_t) * columns : 0);
  }

  bool operator==(const MatrixFormat&) const = default;
};

// The table of MXFP4 and NVFP4: E2M1's values, by code.
inline constexpr std::array<float, 16> kFloat4Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                        -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// A weight on its way from a checkpoint to a device, in host memory. What its format does not call
// for is unspecified.
struct HostMatrix {
  MatrixFormat format;
  // [rows, row_bytes]. The low half of a byte is the even column. Padding may hold any code.
  std::vector<std::byte> values;
  std::vector<std::byte> scales = {};     // [row_groups, column_groups], all finite
  std::vector<uint8_t> zero_points = {};  // likewise, each below 2^bits
  std::array<float, 16> table = {};
  std::vector<int32_t> input_order = {};  // [columns]: column c multiplies input input_order[c]
};

}  // namespace conclave
