#include "checkpoint/formats/scales.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

ScaleType TypeOf(const Tensor& scales) {
  if (scales.type == "F32") return ScaleType::kFloat32;
  if (scales.type == "BF16") return ScaleType::kBfloat16;
  if (scales.type == "F16") return ScaleType::kFloat16;
  return scales.type == "F8_E4M3" ? ScaleType::kFloat8 : ScaleType::kExponent;
}

bool Cuts(uint64_t size, uint64_t length, uint64_t pieces) {
  return size > 0 && DivideRoundingUp(length, size) == pieces;
}

// If any power of two cuts `length` into `pieces`, this one does.
uint64_t PowerOfTwoFor(uint64_t length, uint64_t pieces) {
  return std::bit_ceil(DivideRoundingUp(length, pieces));
}

Scales InBlocks(const Table& table, const Slice& slice, Extent block, uint64_t first_row) {
  const uint64_t skipped = first_row % block.rows;
  const uint64_t rows =
      skipped + slice.rows <= block.rows ? slice.rows : std::gcd(block.rows, skipped);
  const uint64_t columns =
      table.columns == 1 || std::cmp_greater_equal(block.columns, slice.columns)
          ? RoundUp(slice.columns, kCodeRun)
          : block.columns;
  return {.table = table,
          .block_rows = block.rows,
          .first_row = first_row,
          .group = {.rows = static_cast<int>(rows),
                    .columns = static_cast<int>(columns),
                    .scale_type = TypeOf(*table.tensor)}};
}

// Rounding up hides a block's size. Without a hint that fits, only a square is believed.
std::optional<Scales> FindBlocks(const Table& table, const Slice& slice, const FormatHints& hints) {
  const uint64_t side = table.columns > 1 ? PowerOfTwoFor(slice.columns, table.columns)
                                          : PowerOfTwoFor(slice.all_rows(), table.rows);
  const Extent hinted = {static_cast<uint64_t>(hints.block_rows),
                         static_cast<uint64_t>(hints.block_columns)};
  for (const Extent block : {hinted, Extent{128, 128}, Extent{side, side}}) {
    if (!Cuts(block.columns, slice.columns, table.columns)) continue;
    if (Cuts(block.rows, slice.all_rows(), table.rows)) {
      return InBlocks(table, slice, block, slice.first_row());
    }
    // Sections that were quantized apart and then joined each end in a short block.
    if (table.rows % slice.sections == 0 &&
        Cuts(block.rows, slice.rows, table.rows / slice.sections)) {
      return InBlocks(table, slice, block,
                      table.rows / slice.sections * block.rows * slice.section);
    }
  }
  return std::nullopt;
}

// In a matrix of one row, blocks of any height are groups.
int HintedGroupSize(const FormatHints& hints, int64_t rows) {
  const bool blocks_are_groups = hints.block_rows == 1 || (hints.block_rows > 1 && rows == 1);
  return blocks_are_groups ? hints.block_columns : hints.group_size;
}

std::optional<Scales> Explain(const Tensor& tensor, const Slice& slice, const FormatHints& hints) {
  const Extent everything = {slice.all_rows(), static_cast<uint64_t>(slice.columns)};
  std::span<const uint64_t> shape = tensor.shape;
  if (tensor.bytes == 0) return std::nullopt;
  if (std::ranges::all_of(shape, [](uint64_t size) { return size == 1; })) {
    return InBlocks(Table::Of(tensor, {}, 1, 1), slice, everything, 0);
  }
  if (slice.experts > 0) {
    if (std::cmp_not_equal(shape.front(), slice.experts)) return std::nullopt;
    shape = shape.subspan(1);
  }
  // ModelOpt keeps a dimension of 1 for each side of a block.
  const bool has_sides = shape.size() == 4 && shape[1] == 1 && shape[3] == 1;
  const Shape without_sides = has_sides ? Shape{shape[0], shape[2]} : Shape{};
  if (has_sides) shape = without_sides;
  if (shape.size() > 2) return std::nullopt;

  Table table = Table::Of(tensor, slice, shape.empty() ? 1 : shape.front(),
                          shape.size() == 2 ? shape.back() : 1);
  if (shape.size() == 2 && slice.transposed) {
    std::swap(table.rows, table.columns);
    table.transposed = true;
  }
  if (table.rows == 1 && table.columns == 1) return InBlocks(table, slice, everything, 0);
  if (table.rows == slice.all_rows()) {
    const int hinted = HintedGroupSize(hints, table.rows);
    const bool hint_fits = Cuts(hinted, slice.columns, table.columns);
    const std::optional<int> even = FindEvenGroupSize(slice.columns, table.columns);
    const std::optional<int> size =
        even && !hint_fits ? even : FindGroupSize(slice.columns, table.columns, hinted);
    return size ? std::optional(ScalesByGroup(table, slice, *size)) : std::nullopt;
  }
  if (shape.size() == 2) return FindBlocks(table, slice, hints);
  if (std::cmp_not_equal(table.rows, slice.sections)) return std::nullopt;
  return InBlocks(table, slice, {static_cast<uint64_t>(slice.rows), everything.columns},
                  slice.first_row());
}

}  // namespace

absl::Status Scales::Read(const TensorStore& store, const MatrixFormat& format,
                          std::span<std::byte> out) const {
  const uint64_t first = first_row / block_rows;
  const uint64_t count = (first_row + format.rows - 1) / block_rows - first + 1;
  const size_t stored_bytes = table.columns * table.value_bytes;
  const size_t row_bytes = static_cast<size_t>(format.column_groups()) * table.value_bytes;
  if (std::cmp_equal(count, format.row_groups()) && stored_bytes == row_bytes) {
    return table.ReadRows(store, first, count, row_bytes, out);
  }

  std::vector<std::byte> stored(count * stored_bytes);
  RETURN_IF_ERROR(table.ReadRows(store, first, count, stored_bytes, stored));
  for (uint64_t row = 0; std::cmp_less(row, format.row_groups()); ++row) {
    const uint64_t block = (first_row + row * group.rows) / block_rows - first;
    std::memcpy(&out[row * row_bytes], &stored[block * stored_bytes], row_bytes);
  }
  return absl::OkStatus();
}

const Module::Part* FindScale(const Module& module) {
  for (const std::string_view suffix : {"weight_scale", "weight_scale_inv", "scale", "scale_inv"}) {
    if (const Module::Part* part = module.Find(suffix)) return part;
  }
  return nullptr;
}

absl::StatusOr<Scales> TakeScales(QuantizedParts& parts, std::string_view suffix,
                                  const FormatHints& hints) {
  ASSIGN_OR_RETURN(const Module::Part* const part, parts.Take(suffix, kScaleTypes));
  const std::optional<Scales> scales = Explain(*part->tensor, parts.slice(), hints);
  if (!scales) return UnexplainedScales(*part, parts.slice());
  return *scales;
}

Scales ScalesByGroup(const Table& table, const Slice& slice, int group_size) {
  return InBlocks(table, slice, {1, static_cast<uint64_t>(group_size)}, slice.first_row());
}

std::optional<int> FindGroupSize(int columns, uint64_t groups, int hinted) {
  if (groups == 0) return std::nullopt;
  for (const uint64_t size : {static_cast<uint64_t>(hinted), PowerOfTwoFor(columns, groups)}) {
    if (Cuts(size, columns, groups)) return static_cast<int>(size);
  }
  return FindEvenGroupSize(columns, groups);
}

std::optional<int> FindEvenGroupSize(int columns, uint64_t groups) {
  if (groups == 0 || columns % groups != 0) return std::nullopt;
  return static_cast<int>(columns / groups);
}

absl::Status UnexplainedScales(const Module::Part& scales, const Slice& slice) {
  return absl::OutOfRangeError(fmt::format(
      "{}: expected a scale for each block, group or row of a weight of shape {}, found shape {}. "
      "Download the weights again, and check that config.json belongs to them",
      Printable(scales.name), ShapeText(slice.ModuleShape()), ShapeText(scales.tensor->shape)));
}

}  // namespace conclave::checkpoint
