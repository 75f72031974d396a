#include "checkpoint/formats/zero_points.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::checkpoint {

absl::StatusOr<std::vector<uint32_t>> PackedZeroPoints::Read(const TensorStore& store,
                                                             const MatrixFormat& format) const {
  const uint64_t per_word = 32 / BitsPerValue(format.encoding);
  const uint64_t first = first_row / per_word;
  const uint64_t count = DivideRoundingUp(first_row + format.rows, per_word) - first;
  std::vector<uint32_t> words(count * table.columns);
  RETURN_IF_ERROR(table.ReadRows(store, first, count, table.columns * sizeof(uint32_t),
                                 std::as_writable_bytes(std::span(words))));
  return words;
}

void PackedZeroPoints::Unpack(std::span<const uint32_t> words, HostMatrix& out,
                              std::span<const int> field_of) const {
  const int bits = BitsPerValue(out.format.encoding);
  const size_t per_word = 32 / bits;
  const size_t groups = table.columns;
  const uint32_t mask = (1U << bits) - 1;
  for (size_t row = 0; std::cmp_less(row, out.format.rows); ++row) {
    const size_t place = first_row % per_word + row;
    const size_t field = field_of.empty() ? place % per_word : field_of[place % per_word];
    const uint32_t* const from = &words[place / per_word * groups];
    uint8_t* const to = &out.zero_points[row * groups];
    for (size_t group = 0; group < groups; ++group)
      to[group] = (from[group] >> (field * bits)) & mask;
  }
}

absl::StatusOr<SignedZeroPoints> SignedZeroPoints::Take(QuantizedParts& parts,
                                                        std::string_view types,
                                                        const Scales& scales) {
  ASSIGN_OR_RETURN(const Module::Part* const part, parts.Take("weight_zero_point", types));
  const Table& like = scales.table;
  if (part->tensor->shape != like.tensor->shape) {
    return MisshapenTensor(part->name, like.tensor->shape, *part->tensor);
  }
  Scales layout = scales;
  layout.table.tensor = part->tensor;
  layout.table.value_bytes = part->tensor->bytes / (like.tensor->bytes / like.value_bytes);
  layout.table.offset = like.offset / like.value_bytes * layout.table.value_bytes;
  return SignedZeroPoints{layout};
}

absl::Status SignedZeroPoints::Read(const TensorStore& store, HostMatrix& out) const {
  const size_t value_bytes = layout.table.value_bytes;
  std::vector<int8_t> stored(out.format.groups() * value_bytes);
  RETURN_IF_ERROR(layout.Read(store, out.format, std::as_writable_bytes(std::span(stored))));
  const int32_t middle = 1 << (BitsPerValue(out.format.encoding) - 1);
  for (size_t group = 0; group < out.format.groups(); ++group) {
    int32_t zero = stored[group];  // NOLINT(bugprone-signed-char-misuse): it is a number
    if (value_bytes == sizeof(zero)) std::memcpy(&zero, &stored[group * value_bytes], value_bytes);
    if (out.format.group.has_zero_points ? zero < -middle || zero >= middle : zero != 0) {
      return DataLoss(
          "expected a zero point that its codes can hold, found {}. Quantize the model again",
          zero);
    }
    if (out.format.group.has_zero_points) out.zero_points[group] = zero + middle;
  }
  return absl::OkStatus();
}

bool HasUnpackedZeroPoints(const TensorsByName& tensors) {
  constexpr std::string_view kSuffix = ".weight_zero_point";
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    const auto& [name, zeros] = entry;
    if (zeros.type != "I32" || !name.ends_with(kSuffix) || zeros.shape.size() != 2) return false;
    const auto codes =
        tensors.find(name.substr(0, name.size() - kSuffix.size()) + ".weight_packed");
    return zeros.shape[0] > 1 && codes != tensors.end() && codes->second.shape.size() == 2 &&
           codes->second.shape[0] == zeros.shape[0];
  });
}

}  // namespace conclave::checkpoint
