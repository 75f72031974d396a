#include "worker/weights/matrix_cuts.h"

#include <cstring>
#include <span>

#include "base/narrow_float.h"
#include "base/status.h"
#include "checkpoint/formats/row_choice.h"
#include "kernels/arena.h"

namespace conclave::worker {
namespace {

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
    const model::RowRuns one = {1, runs.first + run * runs.stride, runs.length};
    checkpoint::ChooseRows(matrix, {&one, 1}, pieces.emplace_back());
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
