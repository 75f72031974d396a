// A `weight` of FP8 or of signed 8-bit integers, with a scale for the tensor, each row, each group
// or each block. The scale multiplies, even where its name ends in "inv".

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/repack.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/zero_points.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kFloatName = {
    "FP8", "fp8, compressed-tensors, modelopt, fbgemm_fp8, mxfp8, w8a8_fp8, quark, auto-round"};
constexpr FormatName kIntegerName = {"INT8",
                                     "compressed-tensors, w8a8_int8, blockwise_int8, quark"};

struct ByteConverter {
  Table codes;
  uint64_t first_row = 0;
  Scales scales;
  std::optional<SignedZeroPoints> zeros;

  absl::Status operator()(const TensorStore& store, HostMatrix& out) const {
    const size_t row_bytes = out.format.row_bytes();
    // What an earlier matrix left in the padding could pass for NaN.
    if (row_bytes != codes.columns) std::ranges::fill(out.values, std::byte{0});
    RETURN_IF_ERROR(codes.ReadRows(store, first_row, out.format.rows, row_bytes, out.values));
    if (out.format.encoding == Encoding::kInt8) {
      FlipSignBits(out.values);
    } else if (HasFloat8Nan(out.values)) {
      return DataLoss("expected finite weights, found NaN. Quantize the model again");
    }
    if (zeros) RETURN_IF_ERROR(zeros->Read(store, out));
    return scales.Read(store, out);
  }
};

}  // namespace

Recognized RecognizeScaledBytes(const Module& module, const Slice& slice,
                                const FormatHints& hints) {
  constexpr std::string_view kTypes = "F8_E4M3, I8";
  if (!module.Has("weight", kTypes)) return nullptr;
  const bool is_float = !module.Has("weight", "I8");

  QuantizedParts parts(module, slice);
  ByteConverter convert = {.first_row = slice.first_row()};
  const uint64_t rows = slice.all_rows();
  const uint64_t columns = slice.columns;
  ASSIGN_OR_RETURN(convert.codes, slice.transposed
                                      ? parts.TakeTransposed("weight", kTypes, rows, columns)
                                      : parts.Take("weight", kTypes, {rows, columns}));
  // A bare cast to FP8 looks the same as a lost scale, so both are refused.
  const Module::Part* scale = FindScale(module);
  if (scale == nullptr) {
    return MissingCompanion(module, hints.block_rows > 0 ? "weight_scale_inv" : "weight_scale");
  }
  ASSIGN_OR_RETURN(convert.scales, TakeScales(parts, scale->suffix, hints));
  if (module.Has("weight_zero_point")) {
    ASSIGN_OR_RETURN(convert.zeros,
                     SignedZeroPoints::Take(parts, is_float ? kTypes : "I8, I32", convert.scales));
  }

  Grouping group = convert.scales.group;
  group.has_zero_points = convert.zeros && !is_float;
  return std::move(parts).Finish(is_float ? kFloatName : kIntegerName,
                                 is_float ? Encoding::kFloat8 : Encoding::kInt8, group, convert);
}

}  // namespace conclave::checkpoint
