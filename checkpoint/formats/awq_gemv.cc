// AutoAWQ's GEMV layout: a row for each output, in natural order. The rows of `scales` and `qzeros`
// are padded with zeros, which hides the number of groups.

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/scales.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kAwqGemvName = {"AutoAWQ GEMV", "awq, awq gemv"};

bool Fits(int group_size, int columns, const Table& scales) {
  if (group_size < 32 || columns % group_size != 0) return false;
  const int multiple = 8 * std::max(1, 128 / group_size);
  return std::cmp_equal(RoundUp(columns / group_size, multiple), scales.columns);
}

// The writer never makes a scale of zero.
absl::StatusOr<int> CountGroups(const TensorStore& store, const Table& scales) {
  ASSIGN_OR_RETURN(const auto row, scales.ReadAsStored<std::byte>(store, 0, 1));
  size_t bytes = row.size();
  while (bytes > 0 && row[bytes - 1] == std::byte{0}) --bytes;
  return static_cast<int>(DivideRoundingUp(bytes, scales.value_bytes));
}

std::optional<int> ChooseGroupSize(const Table& scales, int columns, const FormatHints& hints) {
  if (Fits(hints.group_size, columns, scales)) return hints.group_size;
  const int groups = hints.values != nullptr ? CountGroups(*hints.values, scales).value_or(0) : 0;
  for (const int size : {FindEvenGroupSize(columns, groups).value_or(0), 128, 64, 32, columns}) {
    if (Fits(size, columns, scales)) return size;
  }
  return std::nullopt;
}

absl::Status ReadZeroPoints(const TensorStore& store, const Table& zeros, uint64_t first_row,
                            HostMatrix& out) {
  ASSIGN_OR_RETURN(const auto words,
                   zeros.ReadAsStored<uint32_t>(store, first_row, out.format.rows));
  const size_t groups = out.format.column_groups();
  for (size_t row = 0; std::cmp_less(row, out.format.rows); ++row) {
    for (size_t group = 0; group < groups; ++group) {
      out.zero_points[row * groups + group] =
          (words[row * zeros.columns + group / 8] >> (group % 8 * 4)) & 15;
    }
  }
  return absl::OkStatus();
}

}  // namespace

Recognized RecognizeAwqGemv(const Module& module, const Slice& slice, const FormatHints& hints) {
  const Extent zeroed = ExtentOf(module, "qzeros");
  const Extent scaled = ExtentOf(module, "scales");
  if (scaled.rows == 0 || ExtentOf(module, "qweight").rows != scaled.rows ||
      scaled.columns != 8 * zeroed.columns || module.Has("g_idx")) {
    return nullptr;
  }

  QuantizedParts parts(module, slice);
  const uint64_t rows = slice.all_rows();
  const uint64_t words = DivideRoundingUp(slice.columns, 8);
  ASSIGN_OR_RETURN(const Table codes, parts.Take("qweight", "I32", {rows, words}));
  ASSIGN_OR_RETURN(const Table zeros, parts.Take("qzeros", "I32", {rows, zeroed.columns}));
  ASSIGN_OR_RETURN(const Table scale_table,
                   parts.Take("scales", kFloatTypes, {rows, scaled.columns}));
  const std::optional<int> group_size = ChooseGroupSize(scale_table, slice.columns, hints);
  if (!group_size) return UnexplainedScales(*module.Find("scales"), slice);

  Scales scales = ScalesByGroup(scale_table, slice, *group_size);
  scales.group.has_zero_points = true;
  return std::move(parts).Finish(
      kAwqGemvName, Encoding::kInt4, scales.group, [=](const TensorStore& store, HostMatrix& out) {
        ASSIGN_OR_RETURN(const int groups, CountGroups(store, scales.table));
        if (groups != out.format.column_groups()) {
          return DataLoss(
              "expected {} scales in a row, found {}. Check the group_size in config.json",
              out.format.column_groups(), groups);
        }
        RETURN_IF_ERROR(codes.ReadRows(store, scales.first_row, out.format.rows,
                                       out.format.row_bytes(), out.values));
        RETURN_IF_ERROR(ReadZeroPoints(store, zeros, scales.first_row, out));
        return scales.Read(store, out);
      });
}

}  // namespace conclave::checkpoint
