// Which rows of its table an NgramLookup reads, and how they are decoded. Every device shares this.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/microscaled_row.h"
#include "kernels/recurrent_operations.h"

namespace conclave::kernels {

// Row number `index` of the token at `position`. `token_at` takes that position or an earlier one.
template <typename TokenAt>
CONCLAVE_HOST_DEVICE int64_t FindNgramRow(const NgramLookup& lookup, int position, int index,
                                          TokenAt token_at) {
  uint64_t hash = 0;
  bool is_padding = false;
  for (int back = 0; back < 2 + index / lookup.heads; ++back) {
    is_padding |= back > position;
    const int32_t token = is_padding ? lookup.padding_token : token_at(position - back);
    is_padding |= lookup.restarts && back > 0 && token == lookup.padding_token;
    const int32_t id = lookup.ids != nullptr ? lookup.ids[token] : token;
    hash ^= static_cast<uint64_t>(id) * static_cast<uint64_t>(lookup.multipliers[back]);
  }
  // The hash is signed, and its remainder is not.
  const int64_t prime = lookup.primes[index];
  const int64_t remainder = static_cast<int64_t>(hash) % prime;
  return lookup.offsets[index] + (remainder < 0 ? remainder + prime : remainder);
}

class TableRow {
 public:
  CONCLAVE_HOST_DEVICE TableRow(const HostTable& table, int64_t row) : format_(table.format) {
    const TablePart part = table.parts[row / format_.rows % table.part_count];
    row %= format_.rows;
    values_ = part.values + row * format_.columns * BytesPerValue(format_.encoding);
    if (!format_.is_quantized()) return;
    scales_ = part.scales + row / format_.group.rows * format_.column_groups() *
                                BytesPerScale(format_.group.scale_type);
  }

  CONCLAVE_HOST_DEVICE float operator[](int column) const {
    if (format_.encoding == Encoding::kFloat32) return Float32(values_, column);
    if (format_.encoding == Encoding::kBfloat16) return Bfloat16(values_, column);
    if (format_.encoding == Encoding::kFloat16) return Float16(values_, column);
    return Float8(values_, column) * Scale(column / format_.group.columns);
  }

 private:
  template <int kBytes>
  static constexpr uint32_t Bits(const std::byte* from, int index) {
    uint32_t bits = 0;
    for (int byte = 0; byte < kBytes; ++byte) {
      bits |= static_cast<uint32_t>(from[index * kBytes + byte]) << 8 * byte;
    }
    return bits;
  }

  static constexpr float Float32(const std::byte* from, int index) {
    return std::bit_cast<float>(Bits<4>(from, index));
  }
  static constexpr float Bfloat16(const std::byte* from, int index) {
    return std::bit_cast<float>(Bits<2>(from, index) << 16);
  }
  static constexpr float Float16(const std::byte* from, int index) {
    const uint32_t bits = Bits<2>(from, index);
    const float magnitude = SmallFloat<10, -14, 0x7BFF>::Decode(bits & 0x7FFF);
    return bits >> 15 != 0 ? -magnitude : magnitude;
  }
  static constexpr float Float8(const std::byte* from, int index) {
    const uint32_t bits = Bits<1>(from, index);
    const float magnitude = E4M3::Decode(bits & 0x7F);
    return bits >> 7 != 0 ? -magnitude : magnitude;
  }

  constexpr float Scale(int group) const {
    const ScaleType type = format_.group.scale_type;
    if (type == ScaleType::kExponent) return std::bit_cast<float>(Bits<1>(scales_, group) << 23);
    if (type == ScaleType::kFloat32) return Float32(scales_, group);
    if (type == ScaleType::kBfloat16) return Bfloat16(scales_, group);
    return type == ScaleType::kFloat16 ? Float16(scales_, group) : Float8(scales_, group);
  }

  const MatrixFormat& format_;
  const std::byte* values_ = nullptr;
  const std::byte* scales_ = nullptr;
};

}  // namespace conclave::kernels
