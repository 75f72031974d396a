#include "checkpoint/labels/label_check.h"

#include <algorithm>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "base/printable.h"
#include "base/status.h"
#include "base/word_list.h"
#include "checkpoint/formats/gptq.h"
#include "checkpoint/formats/zero_points.h"
#include "checkpoint/labels/exclusions.h"

namespace conclave::checkpoint {
namespace {

// A checkpoint that bears one of these labels has either AutoGPTQ's tensors or a stale label.
// Other quantizers use the same tensors, and differ in their zero points.
constexpr std::string_view kMethodsWithoutOwnGptq =
    "gptq, gptq_marlin, awq gemm, awq gemv, awq marlin, compressed-tensors, fp8, modelopt, mxfp4, "
    "bitsandbytes";

bool HoldsCodes(const Manifest::value_type& entry) { return entry.second->format().is_quantized(); }

class LabelCheck {
 public:
  LabelCheck(const QuantizationLabels& labels, Findings& findings)
      : labels_(labels), exclusions_(labels.exclusions), findings_(findings) {}

  void CheckFloats(const model::TensorSpec& spec, const StoredMatrix& matrix) {
    if (labels_.covers_all_others && spec.is_usually_quantized &&
        !exclusions_.MayCover(matrix.module_name())) {
      Warn("unlisted floats", "does not exclude it from quantization", matrix,
           EncodingName(matrix.format().encoding));
    }
  }

  void CheckQuantized(const StoredMatrix& matrix) {
    const FormatName name = matrix.format_name();
    if (!IsListed(labels_.method, name.labels)) {
      return Warn("method", fmt::format("says {}", Printable(labels_.method, 40)), matrix,
                  name.text);
    }
    if (exclusions_.Cover(matrix.module_name())) {
      Warn("quantized exclusion", "excludes it from quantization", matrix, name.text);
    }
    CheckSizes(matrix);
    const MatrixFormat format = matrix.format();
    if (labels_.symmetric == format.group.has_zero_points) {
      Warn("symmetry", *labels_.symmetric ? "says symmetric" : "says asymmetric", matrix,
           *labels_.symmetric ? "codes with zero points" : "codes without zero points");
    }
  }

  // A module that has lost its index looks like one that never needed it.
  void CheckInputOrders(const Manifest& manifest) {
    if (!labels_.reorders_inputs) return;
    const auto indexed = std::ranges::find_if(
        manifest, [](const auto& entry) { return entry.second->format().group.is_permuted; });
    for (const auto& [id, matrix] : manifest) {
      const MatrixFormat format = matrix->format();
      if (!format.is_quantized() || format.group.is_permuted || format.column_groups() == 1)
        continue;
      if (indexed == manifest.end()) {
        if (!IsListed(labels_.method, matrix->format_name().labels)) continue;
        Warn("order", "says activation order", *matrix, "codes without a g_idx");
      } else if (matrix->format_name().text == indexed->second->format_name().text) {
        findings_.AddFault(
            "order", fmt::format("{}: expected a g_idx, since {} says activation order and other "
                                 "modules have one, found none. Download the weights again",
                                 Printable(matrix->module_name()), labels_.file));
      }
    }
  }

 private:
  void CheckSizes(const StoredMatrix& matrix) {
    const MatrixFormat format = matrix.format();
    const int bits = BitsPerValue(format.encoding);
    // Old releases of compressed-tensors put four 7-bit codes in a word, as if they had 8 bits.
    if (labels_.bits.contains(7) && format.encoding == Encoding::kInt8) {
      findings_.AddFault("7 bits",
                         Message(UnimplementedFormat(matrix.module_name(), "7-bit codes")));
    } else if (!labels_.bits.empty() && !labels_.bits.contains(bits)) {
      Warn("bits", fmt::format("says {} bits", absl::StrJoin(labels_.bits, " or ")), matrix,
           fmt::format("{}-bit codes", bits));
    }
    if (format.column_groups() == 1 || labels_.group_sizes.contains(format.group.columns)) return;
    if (!labels_.group_sizes.empty() && format.group.rows == 1) {
      Warn("groups", fmt::format("says groups of {}", absl::StrJoin(labels_.group_sizes, " or ")),
           matrix, fmt::format("groups of {}", format.group.columns));
    } else if (!labels_.block.empty() && format.group.rows > 1 &&
               labels_.block.back() != format.group.columns) {
      Warn("blocks", fmt::format("says blocks of {}", absl::StrJoin(labels_.block, " x ")), matrix,
           fmt::format("blocks of {} x {}", format.group.rows, format.group.columns));
    }
  }

  void Warn(std::string_view kind, std::string_view claim, const StoredMatrix& matrix,
            std::string_view found) {
    findings_.AddWarning(kind,
                         fmt::format("{} is stored as {}, though {} {}; the tensors are believed",
                                     Printable(matrix.module_name()), found, labels_.file, claim));
  }

  const QuantizationLabels& labels_;
  Exclusions exclusions_;
  Findings& findings_;
};

void CheckFlag(std::string_view flag, const Manifest& manifest, Findings& findings) {
  const std::string name = absl::AsciiStrToLower(std::string(flag));
  if (name.empty() || std::ranges::any_of(manifest, [&](const auto& entry) {
        return IsListed(name, entry.second->format_name().labels);
      })) {
    return;
  }
  const auto example = std::ranges::find_if(manifest, HoldsCodes);
  if (example == manifest.end() && name == "none") return;
  findings.AddWarning(
      "flag",
      fmt::format(
          "the weights are stored as {}, though --quantization says {}; the tensors are believed",
          example != manifest.end() ? example->second->format_name().text : "plain floats",
          Printable(flag, 40)));
}

void CheckExpertType(std::string_view label, const Manifest& manifest, Findings& findings) {
  if (label.empty()) return;
  for (const auto& [id, matrix] : manifest) {
    const Encoding stored = matrix->format().encoding;
    if (id.expert == model::WeightId::kNone || !IsQuantized(stored)) continue;
    if (label == (stored == Encoding::kTable4 ? "fp4" : EncodingName(stored))) continue;
    return findings.AddWarning("expert type",
                               fmt::format("the experts are stored as {}, though expert_dtype in "
                                           "config.json says {}; the tensors are believed",
                                           matrix->format_name().text, Printable(label, 40)));
  }
}

}  // namespace

FormatHints MakeHints(const QuantizationLabels& labels, const TensorStore* values,
                      Findings& findings) {
  FormatHints hints = {
      .group_size = labels.group_sizes.size() == 1 ? *labels.group_sizes.begin() : 0,
      .block_rows = labels.block.empty() ? 0 : labels.block.front(),
      .block_columns = labels.block.empty() ? 0 : labels.block.back(),
      .written_by_gptqmodel = labels.written_by_gptqmodel,
      .has_unpacked_zero_points = values != nullptr && HasUnpackedZeroPoints(values->tensors()),
      .saved_uncompressed = labels.saved_uncompressed,
      .values = values};
  // Without the values, they must be assumed to settle what the labels do not.
  const bool has_default =
      labels.method.empty() || values == nullptr || IsListed(labels.method, kMethodsWithoutOwnGptq);
  const int labelled = labels.gptq_version.value_or(has_default ? 1 : 0);
  hints.gptq_version =
      (values != nullptr ? SampleGptqVersion(*values) : std::nullopt).value_or(labelled);
  if (labelled != 0 && hints.gptq_version != labelled && !labels.file.empty()) {
    findings.AddWarning("gptq version",
                        fmt::format("the zero points are those of GPTQ version {}, though {} means "
                                    "version {}; the tensors are believed",
                                    hints.gptq_version, labels.file, labelled));
  }
  return hints;
}

void CheckLabels(const QuantizationLabels& labels, std::string_view flag, const Manifest& manifest,
                 const model::ModelTensors& tensors, Findings& findings) {
  CheckFlag(flag, manifest, findings);
  CheckExpertType(labels.expert_type, manifest, findings);
  const auto example = std::ranges::find_if(manifest, HoldsCodes);
  if (example == manifest.end()) {
    if (labels.file.empty()) return;
    return findings.AddWarning(
        "method", fmt::format("the weights are stored as plain floats, though {} has quantization "
                              "settings; the tensors are believed",
                              labels.file));
  }
  if (labels.method.empty()) {
    const FormatName name = example->second->format_name();
    return findings.AddWarning(
        "method",
        fmt::format(
            "the weights are stored as {}, though config.json names no quantization; the "
            "tensors are believed{}",
            name.text,
            name.text == "GPTQ" ? ", and asymmetric zero points are taken for version 1's" : ""));
  }

  LabelCheck check(labels, findings);
  for (const auto& [id, matrix] : manifest) {
    matrix->format().is_quantized() ? check.CheckQuantized(*matrix)
                                    : check.CheckFloats(tensors.Find(id), *matrix);
  }
  check.CheckInputOrders(manifest);
  if (labels.quantizes_activations) {
    findings.AddNotice(
        "activations",
        fmt::format("{} allows quantized activations; they are kept wider, which loses nothing",
                    labels.file));
  }
}

}  // namespace conclave::checkpoint
