// Scalar conversions between float32 and the narrow floats. Narrowing rounds to nearest, ties to
// even, and keeps NaN, and infinities where the type has them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace conclave {

inline float Bfloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

inline float Float16ToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | shifted);
  // The exponent biases differ by 112. Multiplying also normalises subnormals.
  return std::bit_cast<float>(sign | shifted) * 0x1p112F;
}

inline uint16_t FloatToFloat16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00;
  if (magnitude >= 65520.0F) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint32_t>(std::lrint(magnitude * 0x1p24F));
  const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | ((rebiased + 0xFFF + ((rebiased >> 13) & 1)) >> 13);
}

// E4M3, which has no infinity.
inline constexpr float kLargestFloat8 = 448;

// Saturates at kLargestFloat8.
inline uint8_t FloatToFloat8(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7F;
  if (magnitude >= kLargestFloat8) return sign | 0x7E;
  if (magnitude < 0x1p-6F) return sign | static_cast<uint32_t>(std::lrint(magnitude * 0x1p9F));
  const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
  return sign | ((rebiased + 0x7FFFF + ((rebiased >> 20) & 1)) >> 20);
}

}  // namespace conclave
