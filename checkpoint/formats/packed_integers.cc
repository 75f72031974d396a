// compressed-tensors' pack-quantized format at 4 and 8 bits: a row for each output, with codes in
// natural order and offset by 2^(bits - 1).

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "checkpoint/formats/input_order.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/zero_points.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kPackedIntegersName = {"compressed-tensors", "compressed-tensors"};
constexpr std::string_view kZeroPoint = "weight_zero_point";

struct PackedConverter {
  Table codes;
  uint64_t first_row = 0;
  Scales scales;
  std::optional<PackedZeroPoints> packed_zeros;
  std::optional<SignedZeroPoints> signed_zeros;
  std::optional<Table> groups;

  absl::Status operator()(const TensorStore& store, HostMatrix& out) const {
    RETURN_IF_ERROR(
        codes.ReadRows(store, first_row, out.format.rows, out.format.row_bytes(), out.values));
    RETURN_IF_ERROR(scales.Read(store, out));
    if (packed_zeros) {
      ASSIGN_OR_RETURN(const auto words, packed_zeros->Read(store, out.format));
      packed_zeros->Unpack(words, out);
    }
    if (signed_zeros) RETURN_IF_ERROR(signed_zeros->Read(store, out));
    if (!groups) return absl::OkStatus();

    ASSIGN_OR_RETURN(const auto group_of, groups->ReadAsStored<int32_t>(store, 0, groups->rows));
    // The writer leaves -1 in an index that it never set.
    if (std::ranges::find(group_of, -1) == group_of.end()) return SortByGroup(group_of, out);
    out.format.group.is_permuted = false;
    return absl::OkStatus();
  }
};

// The width whose packing takes `words` for a row. 4 and 8 are tried first.
uint64_t FindBits(uint64_t columns, uint64_t words) {
  for (const uint64_t bits : {4, 8, 1, 2, 3, 5, 6, 7}) {
    if (DivideRoundingUp(columns * bits, 32) == words) return bits;
  }
  return 4;
}

}  // namespace

Recognized RecognizePackedIntegers(const Module& module, const Slice& slice,
                                   const FormatHints& hints) {
  if (!module.Has("weight_packed", "I32")) return nullptr;
  const uint64_t rows = slice.all_rows();
  const uint64_t columns = slice.columns;
  const uint64_t bits = FindBits(columns, ExtentOf(module, "weight_packed").columns);
  if (bits != 4 && bits != 8) {
    return UnimplementedFormat(module.name, fmt::format("{}-bit packing", bits));
  }

  QuantizedParts parts(module, slice);
  PackedConverter convert = {.first_row = slice.first_row()};
  ASSIGN_OR_RETURN(convert.codes, parts.Take("weight_packed", "I32",
                                             {rows, DivideRoundingUp(columns * bits, 32)}));
  ASSIGN_OR_RETURN(convert.scales, TakeScales(parts, "weight_scale", hints));
  // The model gives the shape already.
  parts.Skip("weight_shape");
  // Zero points are packed only beside a scale for each row or group, and only by later releases.
  // With one row the shapes are the same either way, so the other matrices tell.
  if (module.Has(kZeroPoint, "I32") && convert.scales.block_rows == 1 &&
      (rows == 1 ? !hints.has_unpacked_zero_points : ExtentOf(module, kZeroPoint).rows != rows)) {
    ASSIGN_OR_RETURN(const Table zeros,
                     parts.Take(kZeroPoint, "I32",
                                {DivideRoundingUp(rows * bits, 32), convert.scales.table.columns}));
    convert.packed_zeros = {zeros, slice.first_row()};
  } else if (module.Has(kZeroPoint)) {
    ASSIGN_OR_RETURN(convert.signed_zeros,
                     SignedZeroPoints::Take(parts, "I8, I32", convert.scales));
  }
  if (module.Has("weight_g_idx")) {
    ASSIGN_OR_RETURN(convert.groups, parts.Take("weight_g_idx", "I32", {columns}));
  }

  Grouping group = convert.scales.group;
  group.has_zero_points = module.Has(kZeroPoint);
  group.is_permuted = convert.groups.has_value();
  return std::move(parts).Finish(kPackedIntegersName, bits == 4 ? Encoding::kInt4 : Encoding::kInt8,
                                 group, convert);
}

}  // namespace conclave::checkpoint
