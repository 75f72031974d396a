// 4-bit floats (E2M1), two to a byte with the even input in the low half. MXFP4 has a power of two
// for every 32 inputs. NVFP4 has an FP8 scale for every 16, and one more scale for the matrix.

#include <array>
#include <cmath>
#include <utility>

#include "base/status.h"
#include "base/word_list.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/scales.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kMxName = {"MXFP4",
                                "mxfp4, compressed-tensors, fp8, modelopt, quark, auto-round"};
constexpr FormatName kNvName = {"NVFP4",
                                "nvfp4, modelopt, modelopt_fp4, compressed-tensors, auto-round"};
constexpr std::string_view kExponentTypes = "F8_E8M0, U8";

struct Fp4Converter {
  Table codes;
  Scales scales;
  std::optional<Scales> global_scale;
  bool global_scale_divides = false;

  absl::Status operator()(const TensorStore& store, HostMatrix& out) const {
    RETURN_IF_ERROR(codes.ReadRows(store, scales.first_row, out.format.rows, out.format.row_bytes(),
                                   out.values));
    out.table = kFloat4Values;
    if (global_scale) RETURN_IF_ERROR(ScaleTable(store, out));
    return scales.Read(store, out);
  }

  // Each matrix has its own table, so gate and up keep their own global scales.
  absl::Status ScaleTable(const TensorStore& store, HostMatrix& out) const {
    ASSIGN_OR_RETURN(const auto scale,
                     global_scale->table.ReadAsStored<float>(
                         store, global_scale->first_row / global_scale->block_rows, 1));
    for (float& value : out.table)
      value = global_scale_divides ? value / scale[0] : value * scale[0];
    if (std::isfinite(scale[0]) && std::isfinite(out.table.back())) return absl::OkStatus();
    return DataLoss("expected a usable global scale, found {}. Quantize the model again", scale[0]);
  }
};

// The suffix of the codes, or an empty text if the module is in another format.
std::string_view FindCodes(const Module& module, const Slice& slice) {
  if (module.Has("blocks")) return "blocks";
  if (module.Has("weight_packed", "U8")) return "weight_packed";
  // DeepSeek labels pairs of codes I8, as if they were integers.
  const bool holds_pairs = module.Has("weight", "I8") && !slice.transposed &&
                           std::cmp_equal(2 * ExtentOf(module, "weight").columns, slice.columns);
  return holds_pairs || module.Has("weight", "U8, F4") ? "weight" : "";
}

Shape ShapeOfCodes(const Module::Part& codes, uint64_t rows, uint64_t columns) {
  if (codes.suffix == "blocks") return {rows, columns / 32, 16};
  return {rows, codes.tensor->type == "F4" ? columns : columns / 2};
}

absl::StatusOr<Scales> TakeGlobalScale(QuantizedParts& parts, std::string_view suffix) {
  ASSIGN_OR_RETURN(const Scales scale, TakeScales(parts, suffix, {}));
  const Module::Part& part = *parts.module().Find(suffix);
  if (part.tensor->type != "F32") return MistypedTensor(part.name, *part.tensor, "F32");
  if (scale.table.columns > 1 || scale.group.rows < parts.slice().rows) {
    return MisshapenTensor(part.name, {1}, *part.tensor);
  }
  return scale;
}

}  // namespace

Recognized RecognizeFp4(const Module& module, const Slice& slice, const FormatHints& /*hints*/) {
  const std::string_view codes = FindCodes(module, slice);
  if (codes.empty()) return nullptr;
  const Module::Part* scale = codes == "blocks" ? module.Find("scales") : FindScale(module);
  if (scale == nullptr)
    return MissingCompanion(module, codes == "blocks" ? "scales" : "weight_scale");
  const bool is_nv = scale->tensor->type == "F8_E4M3";
  // Bytes with float scales hold integers, in a format that is not ours to name.
  if (!is_nv && !IsListed(scale->tensor->type, kExponentTypes)) return nullptr;
  const int group_size = is_nv ? 16 : 32;
  if (slice.columns % group_size != 0) return UnexplainedScales(*scale, slice);

  QuantizedParts parts(module, slice);
  const uint64_t rows = slice.all_rows();
  const uint64_t columns = slice.columns;
  Fp4Converter convert = {.global_scale_divides = codes == "weight_packed"};
  ASSIGN_OR_RETURN(convert.codes, parts.Take(codes, "U8, I8, F4",
                                             ShapeOfCodes(*module.Find(codes), rows, columns)));
  ASSIGN_OR_RETURN(const Table scales,
                   parts.Take(scale->suffix, kScaleTypes, {rows, columns / group_size}));
  convert.scales = ScalesByGroup(scales, slice, group_size);
  if (is_nv) {
    const std::string suffix =
        convert.global_scale_divides ? "weight_global_scale" : fmt::format("{}_2", scale->suffix);
    ASSIGN_OR_RETURN(convert.global_scale, TakeGlobalScale(parts, suffix));
  }
  parts.Skip("weight_shape");
  return std::move(parts).Finish(is_nv ? kNvName : kMxName, Encoding::kTable4, convert.scales.group,
                                 convert);
}

}  // namespace conclave::checkpoint
