// Where the parts of a quantized matrix lie in device memory. The order within the codes and within
// the scales is each device's own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/matrix_format.h"

namespace conclave::kernels {

// Offsets in bytes. The codes come first. A part that the format does not call for is empty, except
// that the table always has its room.
struct PackedSections {
  static constexpr size_t kAlignment = 64;

  size_t scales;
  size_t zero_points;
  size_t table;
  size_t input_order;
  size_t end;

  // The two counts include the device's padding.
  constexpr PackedSections(const MatrixFormat& format, size_t codes, size_t groups)
      : scales(Aligned(codes * BitsPerValue(format.encoding) / 8)),
        zero_points(scales + Aligned(groups * BytesPerScale(format.group.scale_type))),
        table(zero_points + (format.group.has_zero_points ? Aligned(groups) : 0)),
        input_order(table + sizeof(HostMatrix::table)),
        end(input_order + (format.group.is_permuted ? sizeof(int32_t) * format.columns : 0)) {}

 private:
  static constexpr size_t Aligned(size_t bytes) { return RoundUp(bytes, kAlignment); }
};

// Whether each part that the format calls for has its size.
inline bool IsComplete(const HostMatrix& matrix) {
  const MatrixFormat& format = matrix.format;
  if (matrix.values.size() != format.value_bytes()) return false;
  if (!format.is_quantized()) return true;
  return (format.group.columns % kCodeRun == 0 || format.column_groups() == 1) &&
         matrix.scales.size() == format.groups() * BytesPerScale(format.group.scale_type) &&
         (!format.group.has_zero_points || matrix.zero_points.size() == format.groups()) &&
         (!format.group.is_permuted || std::ssize(matrix.input_order) == format.columns);
}

}  // namespace conclave::kernels
