#include "checkpoint/format_estimate.h"

#include <absl/strings/match.h>
#include <fmt/core.h>

namespace conclave::checkpoint {
namespace {

constexpr int kNvfp4Group = 16;
constexpr int kMxfp4Group = 32;
constexpr int kBitsandbytesGroup = 64;

std::optional<Encoding> CodesOf(const QuantizationLabels& labels) {
  const std::string name = labels.method + " " + labels.algorithm;
  if (absl::StrContains(name, "fp8")) return Encoding::kFloat8;
  if (absl::StrContains(name, "fp4") || labels.method == "bitsandbytes") return Encoding::kTable4;
  if (labels.bits.empty() || *labels.bits.rbegin() > 8) return std::nullopt;
  if (*labels.bits.rbegin() > 4) return Encoding::kInt8;
  // No integer format has groups this small.
  return labels.group_sizes.contains(kNvfp4Group) ? Encoding::kTable4 : Encoding::kInt4;
}

Grouping GroupingOf(Encoding codes, const QuantizationLabels& labels, int columns) {
  if (codes == Encoding::kTable4) {
    if (labels.method == "bitsandbytes") return {1, kBitsandbytesGroup};
    const bool is_nvfp4 =
        labels.group_sizes.contains(kNvfp4Group) || absl::StrContains(labels.algorithm, "nvfp4");
    return {1, is_nvfp4 ? kNvfp4Group : kMxfp4Group, ScaleType::kExponent};
  }
  if (!labels.block.empty()) return {labels.block.front(), labels.block.back()};
  return {.rows = 1,
          .columns = labels.group_sizes.empty() ? columns : *labels.group_sizes.begin(),
          .scale_type = ScaleType::kBfloat16,
          .has_zero_points = codes != Encoding::kFloat8 && labels.symmetric != true &&
                             labels.method != "awq marlin",
          .is_permuted = labels.reorders_inputs};
}

}  // namespace

FormatEstimate::FormatEstimate(const QuantizationLabels& labels, Encoding floats)
    : labels_(labels), floats_(floats), codes_(CodesOf(labels)), exclusions_(labels.exclusions) {}

MatrixFormat FormatEstimate::Of(const model::ModelTensors::Entry& matrix) const {
  const int rows = matrix.spec.rows;
  const int columns = matrix.spec.columns;
  if (!codes_ || !matrix.spec.is_usually_quantized ||
      exclusions_.Cover(
          fmt::format("model.layers.{}.{}", matrix.id.layer, matrix.spec.names.front()))) {
    return {floats_, rows, columns};
  }
  const bool is_fp4_expert = matrix.is_routed() && labels_.expert_type == "fp4";
  const Encoding codes = is_fp4_expert ? Encoding::kTable4 : *codes_;
  return {codes, rows, columns, GroupingOf(codes, labels_, columns)};
}

}  // namespace conclave::checkpoint
