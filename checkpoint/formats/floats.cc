// A `weight` of 32- or 16-bit floats, which needs no conversion.

#include <optional>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/formats/format.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/table.h"

namespace conclave::checkpoint {
namespace {

std::optional<Encoding> FloatEncoding(const Tensor& tensor) {
  if (tensor.type == "F32") return Encoding::kFloat32;
  if (tensor.type == "BF16") return Encoding::kBfloat16;
  if (tensor.type == "F16") return Encoding::kFloat16;
  return std::nullopt;
}

class FloatMatrix final : public StoredMatrix {
 public:
  FloatMatrix(std::string_view module_name, const Table& values, const MatrixFormat& format,
              const Slice& slice)
      : module_name_(module_name),
        values_(values),
        format_(format),
        first_row_(slice.first_row()) {}

  MatrixFormat format() const override { return format_; }
  FormatName format_name() const override { return {}; }
  std::string_view module_name() const override { return module_name_; }
  std::vector<const Tensor*> tensors() const override { return {values_.tensor}; }

  absl::Status Read(const TensorStore& store, HostMatrix& out) const override {
    return ReadRows(store, 0, format_.rows, out);
  }

  absl::Status ReadRows(const TensorStore& store, int first, int count, HostMatrix& out) const {
    out.format = {format_.encoding, count, format_.columns};
    out.values.resize(out.format.value_bytes());
    return values_.ReadRows(store, first_row_ + first, count, format_.row_bytes(), out.values);
  }

 private:
  std::string_view module_name_;
  Table values_;
  MatrixFormat format_;
  uint64_t first_row_;
};

std::unique_ptr<StoredMatrix> RowOf(const Tensor& tensor, Encoding encoding, int sections = 1,
                                    int section = 0) {
  const Slice row = {.rows = 1,
                     .columns = static_cast<int>(tensor.bytes / BytesPerValue(encoding) / sections),
                     .sections = sections,
                     .section = section};
  return std::make_unique<FloatMatrix>("", Table::Of(tensor, row, sections, row.columns),
                                       MatrixFormat{encoding, 1, row.columns}, row);
}

}  // namespace

std::unique_ptr<StoredMatrix> FloatRow(const Tensor& tensor, int sections, int section) {
  const std::optional<Encoding> encoding = FloatEncoding(tensor);
  return encoding ? RowOf(tensor, *encoding, sections, section) : nullptr;
}

std::unique_ptr<StoredMatrix> IntegerBitsRow(const Tensor& tensor) {
  return tensor.type == "I64" ? RowOf(tensor, Encoding::kFloat32) : nullptr;
}

absl::Status ReadFloatRows(const StoredMatrix& matrix, const TensorStore& store, int first,
                           int count, HostMatrix& out) {
  const auto* floats = dynamic_cast<const FloatMatrix*>(&matrix);
  CONCLAVE_CHECK(floats != nullptr && first + count <= floats->format().rows);
  return floats->ReadRows(store, first, count, out);
}

Recognized RecognizeFloats(const Module& module, const Slice& slice, const FormatHints& hints) {
  const Module::Part* weight = module.Find("weight");
  if (weight == nullptr) return nullptr;
  const std::optional<Encoding> encoding = FloatEncoding(*weight->tensor);
  if (!encoding) return nullptr;
  if (const Shape shape = slice.ModuleShape(); weight->tensor->shape != shape) {
    return MisshapenTensor(weight->name, shape, *weight->tensor);
  }
  if (const Module::Part* scale = FindScale(module);
      scale != nullptr && !hints.saved_uncompressed) {
    return absl::AbortedError(fmt::format(
        "{}: expected no scale beside {} weights, found one, and nothing says whether it has been "
        "applied. If it has, remove it; if not, download the quantized model again",
        Printable(scale->name), weight->tensor->type));
  }
  Table values = Table::Of(*weight->tensor, slice, slice.all_rows(), slice.columns);
  values.transposed = slice.transposed;
  return std::make_unique<FloatMatrix>(module.LastingName(), values,
                                       MatrixFormat{*encoding, slice.rows, slice.columns}, slice);
}

}  // namespace conclave::checkpoint
