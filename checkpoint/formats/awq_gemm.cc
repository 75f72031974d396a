// AutoAWQ's GEMM layout. `qweight` has a row for each input, and each word holds eight outputs in
// an interleaved order. `qzeros` is packed in the same way, with a row for each group.

#include <array>
#include <utility>

#include "base/status.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/repack.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/zero_points.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kAwqGemmName = {"AutoAWQ GEMM",
                                     "awq, awq gemm, awq_marlin, moe_wna16, auto-round"};
constexpr std::array kNibbleOfOutput = {0, 4, 1, 5, 2, 6, 3, 7};

absl::Status ReadCodes(const TensorStore& store, const Table& codes, uint64_t first_row,
                       HostMatrix& out) {
  const size_t width = out.format.rows / 8;
  ASSIGN_OR_RETURN(auto words, codes.ReadAsStored<uint32_t>(store, first_row / 8, width));
  // Now each word holds eight inputs of one output, and its place among eight rows says which.
  TransposeNibbles(words, width);
  const size_t row_bytes = out.format.row_bytes();
  for (size_t output = 0; output < 8; ++output) {
    const auto* from = reinterpret_cast<const std::byte*>(&words[kNibbleOfOutput[output] * width]);
    Transpose({from, 8 * width * sizeof(uint32_t)}, out.format.columns / 8, width, sizeof(uint32_t),
              {&out.values[output * row_bytes], 8 * row_bytes});
  }
  return absl::OkStatus();
}

}  // namespace

Recognized RecognizeAwqGemm(const Module& module, const Slice& slice,
                            const FormatHints& /*hints*/) {
  const Extent packed = ExtentOf(module, "qweight");
  const Extent scaled = ExtentOf(module, "scales");
  if (8 * packed.columns != scaled.columns || scaled.rows >= packed.rows) return nullptr;

  QuantizedParts parts(module, slice);
  const uint64_t words = DivideRoundingUp(slice.all_rows(), 8);
  ASSIGN_OR_RETURN(const Table codes, parts.TakeTransposed("qweight", "I32", words, slice.columns));
  const std::optional<int> group_size = FindEvenGroupSize(slice.columns, scaled.rows);
  if (!group_size) return UnexplainedScales(*module.Find("scales"), slice);
  if (slice.rows % 8 != 0 || slice.columns % 8 != 0) {
    return UnimplementedFormat(module.name, "AutoAWQ GEMM with a size that 8 does not divide");
  }
  ASSIGN_OR_RETURN(const Table scale_table,
                   parts.TakeTransposed("scales", kFloatTypes, slice.all_rows(), scaled.rows));
  ASSIGN_OR_RETURN(const Table zero_table,
                   parts.TakeTransposed("qzeros", "I32", words, scaled.rows));

  Scales scales = ScalesByGroup(scale_table, slice, *group_size);
  scales.group.has_zero_points = true;
  const PackedZeroPoints zeros = {zero_table, slice.first_row()};
  return std::move(parts).Finish(
      kAwqGemmName, Encoding::kInt4, scales.group, [=](const TensorStore& store, HostMatrix& out) {
        RETURN_IF_ERROR(ReadCodes(store, codes, zeros.first_row, out));
        ASSIGN_OR_RETURN(const auto zero_words, zeros.Read(store, out.format));
        zeros.Unpack(zero_words, out, kNibbleOfOutput);
        return scales.Read(store, out);
      });
}

}  // namespace conclave::checkpoint
