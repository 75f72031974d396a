#include "checkpoint/formats/quantized_parts.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "base/word_list.h"
#include "checkpoint/formats/repack.h"

namespace conclave::checkpoint {
namespace {

template <typename Bits>
bool AnyHasAllOf(std::span<const std::byte> values, Bits mask) {
  bool found = false;
  for (size_t offset = 0; offset < values.size(); offset += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &values[offset], sizeof(bits));
    found |= (bits & mask) == mask;
  }
  return found;
}

bool AreFinite(std::span<const std::byte> scales, ScaleType type) {
  switch (type) {
    case ScaleType::kFloat32:
      return !AnyHasAllOf<uint32_t>(scales, 0x7F800000);
    case ScaleType::kBfloat16:
      return !AnyHasAllOf<uint16_t>(scales, 0x7F80);
    case ScaleType::kFloat16:
      return !AnyHasAllOf<uint16_t>(scales, 0x7C00);
    case ScaleType::kFloat8:
      return !HasFloat8Nan(scales);
    case ScaleType::kExponent:
      return std::memchr(scales.data(), 0xFF, scales.size()) == nullptr;
  }
  return false;
}

class QuantizedMatrix final : public StoredMatrix {
 public:
  QuantizedMatrix(std::string_view module_name, FormatName name, const MatrixFormat& format,
                  std::vector<const Tensor*> tensors, Converter convert)
      : module_name_(module_name),
        name_(name),
        format_(format),
        tensors_(std::move(tensors)),
        convert_(std::move(convert)) {}

  MatrixFormat format() const override { return format_; }
  FormatName format_name() const override { return name_; }
  std::string_view module_name() const override { return module_name_; }
  std::vector<const Tensor*> tensors() const override { return tensors_; }

  absl::Status Read(const TensorStore& store, HostMatrix& out) const override {
    out.format = format_;
    out.values.resize(format_.value_bytes());
    out.scales.resize(format_.groups() * BytesPerScale(format_.group.scale_type));
    out.zero_points.resize(format_.group.has_zero_points ? format_.groups() : 0);
    absl::Status status = convert_(store, out);
    if (status.ok() && !AreFinite(out.scales, format_.group.scale_type)) {
      status = DataLoss("expected finite scales, found NaN or infinity. Quantize the model again");
    }
    return status.ok() ? status : WithContext(status, Printable(module_name_));
  }

 private:
  std::string_view module_name_;
  FormatName name_;
  MatrixFormat format_;
  std::vector<const Tensor*> tensors_;
  Converter convert_;
};

}  // namespace

absl::StatusOr<const Module::Part*> QuantizedParts::Take(std::string_view suffix,
                                                         std::string_view types) {
  const Module::Part* part = module_.Find(suffix);
  if (part == nullptr) return MissingCompanion(module_, suffix);
  if (!IsListed(part->tensor->type, types)) return MistypedTensor(part->name, *part->tensor, types);
  tensors_.push_back(part->tensor);
  return part;
}

absl::StatusOr<Table> QuantizedParts::Take(std::string_view suffix, std::string_view types,
                                           Shape shape) {
  ASSIGN_OR_RETURN(const Module::Part* const part, Take(suffix, types));
  const uint64_t rows = shape.front();
  uint64_t columns = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) columns *= shape[axis];
  if (slice_.experts > 0) shape.insert(shape.begin(), slice_.experts);
  if (part->tensor->shape != shape || part->tensor->bytes == 0) {
    return MisshapenTensor(part->name, shape, *part->tensor);
  }
  // A table's values are whole bytes.
  return Table::Of(*part->tensor, slice_, rows, part->tensor->type == "F4" ? columns / 2 : columns);
}

absl::StatusOr<Table> QuantizedParts::TakeTransposed(std::string_view suffix,
                                                     std::string_view types, uint64_t rows,
                                                     uint64_t columns) {
  ASSIGN_OR_RETURN(Table table, Take(suffix, types, {columns, rows}));
  std::swap(table.rows, table.columns);
  table.transposed = true;
  return table;
}

void QuantizedParts::Skip(std::string_view suffix) {
  if (const Module::Part* part = module_.Find(suffix)) tensors_.push_back(part->tensor);
}

Recognized QuantizedParts::Finish(FormatName name, Encoding encoding, const Grouping& group,
                                  Converter convert) && {
  if (group.columns % kCodeRun != 0) {
    return UnimplementedFormat(module_.name,
                               fmt::format("{} in groups of {}", name.text, group.columns));
  }
  return std::make_unique<QuantizedMatrix>(
      module_.LastingName(), name, MatrixFormat{encoding, slice_.rows, slice_.columns, group},
      std::move(tensors_), std::move(convert));
}

}  // namespace conclave::checkpoint
