// The arithmetic of a microscaled row (base/cache_rows.h), which every device shares.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/cache_rows.h"
#include "kernels/cache_scales.h"
#include "kernels/host_device.h"

namespace conclave::kernels {

// The magnitudes of a float with few bits and no infinity.
template <int kMantissaBits, int kLeastExponent, uint32_t kLargestCode>
struct SmallFloat {
  // To the nearest, with ties to even. It saturates.
  CONCLAVE_HOST_DEVICE static uint32_t Encode(float magnitude) {
    const int own = static_cast<int>(std::bit_cast<uint32_t>(magnitude) >> 23) - 127;
    const int exponent = own > kLeastExponent ? own : kLeastExponent;
    const auto steps = static_cast<uint32_t>(rintf(ldexpf(magnitude, kMantissaBits - exponent)));
    const uint32_t code = ((exponent - kLeastExponent) << kMantissaBits) + steps;
    return code < kLargestCode ? code : kLargestCode;
  }

  static constexpr float Decode(uint32_t code) {
    constexpr float kLeastStep =
        std::bit_cast<float>(uint32_t{127 + kLeastExponent - kMantissaBits} << 23);
    constexpr uint32_t kBias = uint32_t{126 + kLeastExponent} << 23;
    return code >> kMantissaBits == 0
               ? static_cast<float>(code) * kLeastStep
               : std::bit_cast<float>((code << (23 - kMantissaBits)) + kBias);
  }
};
using E2M1 = SmallFloat<1, 0, 0x7>;
using E4M3 = SmallFloat<3, -6, 0x7E>;

// The low half of a byte is the even channel.
constexpr float DecodeFloat4(uint32_t code) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(E2M1::Decode(code & 7)) | (code & 8) << 28);
}

class MicroscaledRow {
 public:
  constexpr explicit MicroscaledRow(LatentRowFormat format) : format_(format) {}

  constexpr bool has_bytes() const { return format_.microscaling == Microscaling::kMxfp8; }

  // NaN for a group that held a value which is not finite.
  constexpr float Scale(const std::byte* row, int group) const {
    return DecodeScale(static_cast<uint32_t>(row[ScaleOffset(group)]));
  }

  // `values[channel]` gives the row's floats.
  template <typename Values>
  CONCLAVE_HOST_DEVICE void WriteGroup(Values values, int group, std::byte* row) const {
    const int first = group * format_.group_channels();
    const auto value = [&](int index) {
      return first + index < format_.width ? values[first + index] : 0.0F;
    };
    uint32_t largest = 0;
    for (int index = 0; index < format_.group_channels(); ++index) {
      const uint32_t bits = MagnitudeBits(value(index));
      if (bits > largest) largest = bits;
    }
    const uint32_t scale_code = EncodeScale(std::bit_cast<float>(largest));
    row[ScaleOffset(group)] = static_cast<std::byte>(scale_code);

    const float scale = DecodeScale(scale_code);
    const auto code = [&](int index) -> uint32_t {
      if (scale_code == kNanScale) return 0;
      const float scaled = value(index) / scale;
      const uint32_t sign = std::bit_cast<uint32_t>(scaled) >> 31;
      return has_bytes() ? E4M3::Encode(fabsf(scaled)) | sign << 7
                         : E2M1::Encode(fabsf(scaled)) | sign << 3;
    };
    std::byte* codes = row + group * format_.group_bytes();
    for (int index = 0; index < format_.group_bytes(); ++index) {
      codes[index] = static_cast<std::byte>(
          has_bytes() ? code(index) : code(2 * index) | code(2 * index + 1) << 4);
    }
  }

 private:
  static constexpr uint32_t kNanScale = 0xFF;
  static constexpr float kLargestFloat4 = 6;

  constexpr int ScaleOffset(int group) const {
    return format_.groups() * format_.group_bytes() + group;
  }

  // The floors are those that the model was trained with.
  CONCLAVE_HOST_DEVICE uint32_t EncodeScale(float largest) const {
    if (!(largest < INFINITY)) return kNanScale;
    if (format_.microscaling == Microscaling::kNvfp4) {
      return E4M3::Encode(fmaxf(largest, kLargestFloat4 * 0x1p-9F) / kLargestFloat4);
    }
    const float exact = has_bytes()
                            ? fmaxf(largest, 1e-4F) * (1 / kLargestFloat8)
                            : fmaxf(largest, kLargestFloat4 * 0x1p-126F) * (1 / kLargestFloat4);
    return (std::bit_cast<uint32_t>(exact) + 0x7FFFFF) >> 23;
  }

  constexpr float DecodeScale(uint32_t code) const {
    if (code == kNanScale) return std::numeric_limits<float>::quiet_NaN();
    return format_.microscaling == Microscaling::kNvfp4 ? E4M3::Decode(code)
                                                        : std::bit_cast<float>(code << 23);
  }

  LatentRowFormat format_;
};

}  // namespace conclave::kernels
