#include "checkpoint/formats/input_order.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "base/status.h"
#include "checkpoint/formats/repack.h"

namespace conclave::checkpoint {
namespace {

absl::Status FindOrder(std::span<const int32_t> group_of, HostMatrix& matrix) {
  const MatrixFormat& format = matrix.format;
  std::vector<int> placed(format.column_groups());
  matrix.input_order.resize(format.columns);
  for (int input = 0; input < format.columns; ++input) {
    const int32_t group = group_of[input];
    if (group < 0 || group >= format.column_groups()) {
      return DataLoss(
          "expected g_idx to name one of {} groups, found {}. Download the weights again",
          format.column_groups(), group);
    }
    const int column = group * format.group.columns + placed[group];
    if (++placed[group] > format.group.columns || column >= format.columns) {
      return DataLoss(
          "expected g_idx to make groups of {} inputs, found too many in group {}. Check the "
          "group_size in config.json",
          format.group.columns, group);
    }
    matrix.input_order[column] = input;
  }
  return absl::OkStatus();
}

// Every row moves in the same way, so a band of rows is turned on its side and moved as vectors.
void PermuteColumns(HostMatrix& matrix) {
  constexpr size_t kBandRows = 64;
  const size_t rows = matrix.format.rows;
  const size_t row_bytes = matrix.format.row_bytes();
  const size_t words = row_bytes / sizeof(uint32_t);
  std::vector<uint32_t> before(words * kBandRows);
  std::vector<uint32_t> after(before.size());
  constexpr size_t kStride = kBandRows * sizeof(uint32_t);
  for (size_t first = 0; first < rows; first += kBandRows) {
    const size_t count = std::min(kBandRows, rows - first);
    std::byte* const band = &matrix.values[first * row_bytes];
    Transpose({band, row_bytes}, count, words, sizeof(uint32_t),
              {reinterpret_cast<std::byte*>(before.data()), kStride});
    GatherCodes(before, kBandRows, BitsPerValue(matrix.format.encoding), matrix.input_order, after);
    Transpose({reinterpret_cast<const std::byte*>(after.data()), kStride}, words, count,
              sizeof(uint32_t), {band, row_bytes});
  }
}

}  // namespace

absl::Status SortByGroup(std::span<const int32_t> group_of, HostMatrix& matrix) {
  RETURN_IF_ERROR(FindOrder(group_of, matrix));
  matrix.format.group.is_permuted = !std::ranges::is_sorted(group_of);
  if (matrix.format.group.is_permuted) PermuteColumns(matrix);
  return absl::OkStatus();
}

}  // namespace conclave::checkpoint
