#include "worker/weights/matrix_cuts.h"

#include <cstring>
#include <numeric>
#include <span>

#include "base/narrow_float.h"
#include "base/status.h"
#include "kernels/arena.h"

namespace conclave::worker {
namespace {

template <typename Value>
void AppendRows(const std::vector<Value>& from, size_t row_length, size_t first, size_t count,
                std::vector<Value>& to) {
  const auto rows = std::span(from).subspan(first * row_length, count * row_length);
  to.insert(to.end(), rows.begin(), rows.end());
}

HostMatrix CutPiece(const HostMatrix& matrix, int first, int length) {
  const MatrixFormat& whole = matrix.format;
  HostMatrix piece = {.format = whole, .table = matrix.table};
  piece.format.rows = length;
  AppendRows(matrix.values, whole.row_bytes(), first, length, piece.values);
  if (!whole.is_quantized()) return piece;

  if (whole.group.is_permuted) piece.input_order = matrix.input_order;
  // A piece that starts inside a block of scales gets finer blocks.
  piece.format.group.rows = std::gcd(whole.group.rows, first);
  const size_t groups = whole.column_groups();
  for (int row = first; row < first + length; row += piece.format.group.rows) {
    const size_t block = row / whole.group.rows;
    AppendRows(matrix.scales, groups * BytesPerScale(whole.group.scale_type), block, 1,
               piece.scales);
    if (whole.group.has_zero_points) {
      AppendRows(matrix.zero_points, groups, block, 1, piece.zero_points);
    }
  }
  return piece;
}

// The runs' rows, end to end. Every device can do this for any encoding, since it is embedding.
absl::StatusOr<std::vector<float>> DecodeRows(const HostMatrix& matrix, model::RowRuns runs,
                                              kernels::Device& device) {
  std::vector<int32_t> rows;
  for (int run = 0; run < runs.count; ++run) {
    for (int row = 0; row < runs.length; ++row)
      rows.push_back(runs.first + run * runs.stride + row);
  }
  std::vector<float> values(rows.size() * matrix.format.columns);
  kernels::Arena memory(device, kernels::Device::Usage::kFilledAtOnce);
  ASSIGN_OR_RETURN(std::byte* const packed,
                   memory.Take<std::byte>(device.PackedBytes(matrix.format)));
  ASSIGN_OR_RETURN(float* const decoded, memory.Take<float>(values.size()));
  ASSIGN_OR_RETURN(const int32_t* const wanted, memory.Copy(rows));
  device.Embed(device.PackMatrix(matrix, packed), wanted, 1,
               {decoded, static_cast<int>(rows.size()), matrix.format.columns});
  kernels::Download(device, decoded, std::span(values));
  RETURN_IF_ERROR(device.Synchronize());
  return values;
}

// `values` has the result's columns as its rows.
template <auto Narrow>
HostMatrix Transpose(const float* values, const MatrixFormat& format) {
  HostMatrix matrix = {.format = format, .values = std::vector<std::byte>(format.value_bytes())};
  std::byte* next = matrix.values.data();
  for (int row = 0; row < format.rows; ++row) {
    for (int column = 0; column < format.columns; ++column) {
      const auto value = Narrow(values[column * format.rows + row]);
      std::memcpy(next, &value, sizeof(value));
      next += sizeof(value);
    }
  }
  return matrix;
}

float AsItIs(float value) { return value; }

}  // namespace

std::vector<HostMatrix> CutRows(const HostMatrix& matrix, model::RowRuns runs) {
  std::vector<HostMatrix> pieces;
  for (int run = 0; run < runs.count; ++run) {
    pieces.push_back(CutPiece(matrix, runs.first + run * runs.stride, runs.length));
  }
  return pieces;
}

absl::StatusOr<std::vector<HostMatrix>> CutAndTransposeRows(const HostMatrix& matrix,
                                                            model::RowRuns runs, Encoding encoding,
                                                            kernels::Device& device) {
  ASSIGN_OR_RETURN(const std::vector<float> values, DecodeRows(matrix, runs, device));
  auto* transpose = &Transpose<AsItIs>;
  if (encoding == Encoding::kBfloat16) transpose = &Transpose<FloatToBfloat16>;
  if (encoding == Encoding::kFloat16) transpose = &Transpose<FloatToFloat16>;
  const MatrixFormat format = {encoding, matrix.format.columns, runs.length};
  std::vector<HostMatrix> pieces;
  for (size_t first = 0; first < values.size(); first += values.size() / runs.count) {
    pieces.push_back(transpose(&values[first], format));
  }
  return pieces;
}

}  // namespace conclave::worker
