#include "checkpoint/files/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json_scan.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;             // the format's own limit
constexpr uint64_t kMaxTotalHeaderBytes = uint64_t{1} << 30;  // about eight million tensors
constexpr size_t kMaxDimensions = 16;
// Leaves room to add offsets without overflow.
constexpr uint64_t kMaxOffset = uint64_t{1} << 60;

struct TensorType {
  std::string_view name;
  uint64_t bits;
};

constexpr auto kTensorTypes = std::to_array<TensorType>({
    {"BF16", 16},   {"F16", 16},    {"F32", 32},        {"F64", 64},        {"F8_E4M3", 8},
    {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F6_E2M3", 6},
    {"F6_E3M2", 6}, {"F4", 4},      {"BOOL", 8},        {"I8", 8},          {"U8", 8},
    {"I16", 16},    {"U16", 16},    {"I32", 32},        {"U32", 32},        {"I64", 64},
    {"U64", 64},    {"C64", 64},
});

// Builds the tensors as the header goes by: a tree of it would take several times as long.
class HeaderReader {
 public:
  explicit HeaderReader(uint64_t data_offset) : data_offset_(data_offset) {}

  absl::Status Visit(const JsonEvent& event) {
    if (event.depth == 0) {
      if (event.kind == Kind::kObject || event.kind == Kind::kEnd) return absl::OkStatus();
      return DataLoss("expected an object as the header, found {}", event.type_name());
    }
    if (event.depth == 1 && event.kind != Kind::kEnd) name_ = event.key;
    if (name_ == "__metadata__") return absl::OkStatus();
    const absl::Status status = VisitEntry(event);
    return status.ok() ? status : WithContext(status, Printable(name_));
  }

  TensorsByName Finish() && { return std::move(tensors_); }

 private:
  using Kind = JsonEvent::Kind;

  struct Sizes {
    bool is_present = false;
    Shape values;
  };

  static absl::Status Malformed(std::string_view found) {
    return DataLoss("expected a dtype, a shape and two data_offsets, found {}", found);
  }

  absl::Status VisitEntry(const JsonEvent& event) {
    if (event.kind == Kind::kEnd) return event.depth == 1 ? AddTensor() : absl::OkStatus();
    if (event.depth == 1) {
      type_ = nullptr;
      shape_.is_present = range_.is_present = false;
      return event.kind == Kind::kObject ? absl::OkStatus() : Malformed(event.type_name());
    }
    if (event.depth == 2) return VisitField(event);
    if (list_ == nullptr) return absl::OkStatus();  // inside a field that the format does not have
    if (event.kind != Kind::kUnsigned || event.number > kMaxOffset) {
      return Malformed("a size that is not a whole number up to 2^60");
    }
    if (list_->values.size() == kMaxDimensions) return Malformed("too many dimensions");
    list_->values.push_back(event.number);
    return absl::OkStatus();
  }

  absl::Status VisitField(const JsonEvent& event) {
    list_ = nullptr;
    if (event.key == "shape" || event.key == "data_offsets") {
      if (event.kind != Kind::kArray) return Malformed("sizes that are not a list");
      list_ = event.key == "shape" ? &shape_ : &range_;
      list_->is_present = true;
      list_->values.clear();
    } else if (event.key == "dtype") {
      if (event.kind != Kind::kString) return Malformed("a dtype that is not a string");
      type_ = std::ranges::find(kTensorTypes, event.text, &TensorType::name);
      if (type_ == kTensorTypes.end()) {
        return DataLoss("expected a safetensors dtype, found \"{}\"", Printable(event.text, 40));
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddTensor() {
    if (type_ == nullptr || !shape_.is_present || !range_.is_present) {
      return Malformed("one of them missing");
    }
    const Shape& range = range_.values;
    if (range.size() != 2 || range[0] > range[1]) return Malformed("offsets " + ShapeText(range));

    const uint64_t bytes = range[1] - range[0];
    uint64_t bits = type_->bits;
    bool overflowed = false;
    for (const uint64_t size : shape_.values) {
      overflowed |= __builtin_mul_overflow(bits, size, &bits);
    }
    if (overflowed || bits != bytes * 8) {
      return DataLoss("expected the bytes of a {} tensor of shape {}, found {} bytes", type_->name,
                      ShapeText(shape_.values), bytes);
    }
    const size_t count = tensors_.size();
    // Most writers sort the names.
    tensors_.emplace_hint(tensors_.end(), name_,
                          Tensor{.type = type_->name,
                                 .shape = shape_.values,
                                 .offset = data_offset_ + range[0],
                                 .bytes = bytes});
    return tensors_.size() > count ? absl::OkStatus() : DataLoss("expected one entry, found two");
  }

  const uint64_t data_offset_;
  TensorsByName tensors_;

  // Of the entry that is being read.
  std::string name_;
  const TensorType* type_ = nullptr;
  Sizes shape_;
  Sizes range_;
  Sizes* list_ = nullptr;  // which of the two the next numbers belong to
};

absl::Status CheckTiling(const TensorsByName& tensors, uint64_t data_offset, uint64_t file_bytes) {
  std::vector<const TensorsByName::value_type*> in_order;
  in_order.reserve(tensors.size());
  for (const auto& entry : tensors) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, [](const auto* entry) {
    return std::pair(entry->second.offset, entry->second.bytes);
  });

  uint64_t end = data_offset;
  for (const auto* entry : in_order) {
    if (entry->second.offset != end) {
      return DataLoss("expected {} to start at byte {}, found it at byte {}",
                      Printable(entry->first), end, entry->second.offset);
    }
    end += entry->second.bytes;
  }
  if (end != file_bytes) {
    return DataLoss("expected {} bytes, found {}{}", end, file_bytes,
                    file_bytes < end ? ", so the file was cut short" : "");
  }
  return absl::OkStatus();
}

}  // namespace

std::string ShapeText(std::span<const uint64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

absl::StatusOr<uint64_t> FindSafetensorsData(const OpenFile& file) {
  constexpr std::string_view kPointerOpening = "version https://git-lfs";
  static_assert(kPointerOpening.size() == kSafetensorsOpeningBytes);
  const uint64_t file_bytes = file.version().bytes;
  if (file_bytes < kLengthBytes) {
    return DataLoss("expected a safetensors file, found only {} bytes", file_bytes);
  }
  std::string opening(std::min(file_bytes, kSafetensorsOpeningBytes), '\0');
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(opening))));
  if (opening == kPointerOpening) {
    return FailedPrecondition(
        "expected weights, found a Git LFS pointer. Run `git lfs pull` in the model's folder");
  }

  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, opening.data(), kLengthBytes);
  if (header_bytes > kMaxHeaderBytes) {
    return DataLoss("expected a safetensors file, found one that starts with \"{}\"",
                    Printable(opening));
  }
  if (header_bytes > file_bytes - kLengthBytes) {
    return DataLoss("expected a header of {} bytes, found {}, so the file was cut short",
                    header_bytes, file_bytes - kLengthBytes);
  }
  return kLengthBytes + header_bytes;
}

absl::Status CheckTotalHeaderBytes(uint64_t bytes) {
  if (bytes <= kMaxTotalHeaderBytes) return absl::OkStatus();
  return ResourceExhausted(
      "expected at most {} of safetensors headers in all, found more. Check the model's source",
      PrintableBytes(kMaxTotalHeaderBytes));
}

absl::StatusOr<TensorsByName> ReadSafetensorsHeader(const OpenFile& file) {
  ASSIGN_OR_RETURN(const uint64_t data_offset, FindSafetensorsData(file));
  std::string header(data_offset - kLengthBytes, '\0');
  RETURN_IF_ERROR(file.ReadAt(kLengthBytes, std::as_writable_bytes(std::span(header))));
  return ParseSafetensorsHeader(header, file.version().bytes);
}

absl::StatusOr<TensorsByName> ParseSafetensorsHeader(std::string_view header, uint64_t file_bytes) {
  const uint64_t data_offset = kLengthBytes + header.size();
  HeaderReader reader(data_offset);
  const absl::Status read =
      ScanJson(header, [&](const JsonEvent& event) { return reader.Visit(event); });
  if (absl::IsInvalidArgument(read)) return DataLoss("the header is {}", Message(read));
  RETURN_IF_ERROR(read);
  TensorsByName tensors = std::move(reader).Finish();
  RETURN_IF_ERROR(CheckTiling(tensors, data_offset, file_bytes));
  return tensors;
}

}  // namespace conclave::checkpoint
