#include "checkpoint/format_summary.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace conclave::checkpoint {
namespace {

constexpr auto kKinds = std::to_array<std::string_view>({"embedding", "n-grams", "attention", "mlp",
                                                         "router", "shared experts", "experts",
                                                         "MTP input", "DSpark input", "head"});

std::string DescribeScales(const MatrixFormat& format) {
  if (format.column_groups() == 1 && format.row_groups() == 1) return "one scale";
  if (format.group.rows > 1) {
    return fmt::format("blocks of {} x {}", format.group.rows, format.group.columns);
  }
  if (format.column_groups() == 1) return "a scale per row";
  return fmt::format("groups of {}", format.group.columns);
}

std::string Describe(const StoredMatrix& matrix) {
  const MatrixFormat format = matrix.format();
  if (!format.is_quantized()) return std::string(EncodingName(format.encoding));
  return fmt::format("{}, {}-bit, {}", matrix.format_name().text, BitsPerValue(format.encoding),
                     DescribeScales(format));
}

}  // namespace

std::vector<FormatUse> SummarizeFormats(const Manifest& manifest,
                                        const model::ModelTensors& tensors) {
  std::vector<FormatUse> uses;
  for (const auto& [id, matrix] : manifest) {
    const model::TensorSpec& spec = tensors.Find(id);
    if (!spec.is_matrix()) continue;
    FormatUse next = {.kind = std::string(spec.part), .format = Describe(*matrix)};
    auto use = std::ranges::find_if(uses, [&](const FormatUse& known) {
      return known.kind == next.kind && known.format == next.format;
    });
    if (use == uses.end()) use = uses.insert(use, std::move(next));
    ++use->matrices;
    use->bytes += matrix->format().bytes();
  }
  std::ranges::stable_sort(
      uses, {}, [](const FormatUse& use) { return std::ranges::find(kKinds, use.kind); });
  return uses;
}

}  // namespace conclave::checkpoint
