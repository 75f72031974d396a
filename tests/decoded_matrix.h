// The slow, obvious reading of a HostMatrix, against which both converters and kernels are tested.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/matrix_format.h"
#include "base/narrow_float.h"

namespace conclave::kernels::reference {

template <typename Value>
Value ValueAt(const std::vector<std::byte>& bytes, size_t index) {
  Value value{};
  std::memcpy(&value, &bytes.at(index * sizeof(Value)), sizeof(Value));
  return value;
}

inline float E4M3(uint8_t code) {
  const int exponent = (code >> 3) & 15;
  const int fraction = code & 7;
  const float magnitude = exponent == 0
                              ? std::ldexp(static_cast<float>(fraction), -9)
                              : std::ldexp(static_cast<float>(8 + fraction), exponent - 10);
  return code < 128 ? magnitude : -magnitude;
}

inline float ScaleAt(const HostMatrix& matrix, size_t group) {
  switch (matrix.format.group.scale_type) {
    case ScaleType::kFloat32:
      return ValueAt<float>(matrix.scales, group);
    case ScaleType::kBfloat16:
      return Bfloat16ToFloat(ValueAt<uint16_t>(matrix.scales, group));
    case ScaleType::kFloat16:
      return Float16ToFloat(ValueAt<uint16_t>(matrix.scales, group));
    case ScaleType::kFloat8:
      return E4M3(ValueAt<uint8_t>(matrix.scales, group));
    case ScaleType::kExponent:
      return std::ldexp(1.0F, ValueAt<uint8_t>(matrix.scales, group) - 127);
  }
  return NAN;
}

inline float StoredValue(const HostMatrix& matrix, size_t row, size_t column) {
  const MatrixFormat& format = matrix.format;
  const size_t index = row * format.columns + column;
  if (format.encoding == Encoding::kFloat32) return ValueAt<float>(matrix.values, index);
  if (!format.is_quantized()) {
    const auto bits = ValueAt<uint16_t>(matrix.values, index);
    return format.encoding == Encoding::kFloat16 ? Float16ToFloat(bits) : Bfloat16ToFloat(bits);
  }

  const int bits = BitsPerValue(format.encoding);
  const int byte = ValueAt<uint8_t>(matrix.values, row * format.row_bytes() + column * bits / 8);
  const int code = bits == 8 ? byte : (byte >> (column % 2 * 4)) & 15;
  const size_t group =
      row / format.group.rows * format.column_groups() + column / format.group.columns;
  const float scale = ScaleAt(matrix, group);
  if (format.encoding == Encoding::kFloat8) return E4M3(code) * scale;
  if (format.encoding == Encoding::kTable4) return matrix.table.at(code) * scale;
  const int zero = format.group.has_zero_points ? matrix.zero_points.at(group) : 1 << (bits - 1);
  return static_cast<float>(code - zero) * scale;
}

// What multiplies each input, in the inputs' own order.
inline std::vector<float> DecodeRow(const HostMatrix& matrix, int row) {
  std::vector<float> values(matrix.format.columns);
  for (size_t column = 0; column < values.size(); ++column) {
    const size_t input = matrix.format.group.is_permuted ? matrix.input_order.at(column) : column;
    values.at(input) = StoredValue(matrix, row, column);
  }
  return values;
}

}  // namespace conclave::kernels::reference
