#include "kernels/self_check/random_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "base/narrow_float.h"

namespace conclave::kernels::self_check {
namespace {

using Random = std::minstd_rand;

float Signed(Random& random) { return std::uniform_real_distribution<float>(-1, 1)(random); }

template <typename Make>
std::vector<std::byte> Generate(size_t count, Make make) {
  constexpr size_t kWidth = sizeof(make());
  std::vector<std::byte> bytes(count * kWidth);
  for (size_t index = 0; index < count; ++index) {
    const auto stored = make();
    std::memcpy(&bytes[index * kWidth], &stored, kWidth);
  }
  return bytes;
}

std::vector<std::byte> RandomValues(const MatrixFormat& format, Random& random) {
  const size_t bytes = format.value_bytes();
  switch (format.encoding) {
    case Encoding::kFloat32:
      return Generate(bytes / 4, [&] { return Signed(random); });
    case Encoding::kBfloat16:
      return Generate(bytes / 2, [&] { return FloatToBfloat16(Signed(random)); });
    case Encoding::kFloat16:
      return Generate(bytes / 2, [&] { return FloatToFloat16(Signed(random)); });
    case Encoding::kFloat8:  // any code but NaN
      return Generate(bytes, [&] {
        const uint32_t bits = random();
        return static_cast<uint8_t>((bits & 0x80) | (bits >> 8) % 0x7F);
      });
    case Encoding::kInt8:
    case Encoding::kInt4:
    case Encoding::kTable4:
      break;
  }
  return Generate(bytes, [&] { return static_cast<uint8_t>(random()); });
}

// Their magnitudes are below 2^exponent.
std::vector<std::byte> RandomScales(const MatrixFormat& format, int exponent, Random& random) {
  const size_t count = format.groups();
  const auto scale = [&] { return std::ldexp(Signed(random), exponent); };
  switch (format.group.scale_type) {
    case ScaleType::kFloat32:
      return Generate(count, scale);
    case ScaleType::kBfloat16:
      return Generate(count, [&] { return FloatToBfloat16(scale()); });
    case ScaleType::kFloat16:
      return Generate(count, [&] { return FloatToFloat16(scale()); });
    case ScaleType::kFloat8:
      return Generate(count, [&] {
        const uint16_t half = FloatToFloat16(scale() / 256);
        return static_cast<uint8_t>((half >> 8 & 0x80) | (half >> 7 & 0x7F));
      });
    case ScaleType::kExponent:
      break;
  }
  return Generate(count, [&] { return static_cast<uint8_t>(126 + exponent - random() % 3); });
}

}  // namespace

HostMatrix RandomHostMatrix(const MatrixFormat& format, uint32_t seed) {
  // Seeded directly with another generator's output, it would repeat that one's numbers.
  std::seed_seq seeds{seed};
  Random random(seeds);
  HostMatrix matrix{format, RandomValues(format, random)};
  if (!format.is_quantized()) return matrix;
  const int bits = BitsPerValue(format.encoding);
  matrix.scales = RandomScales(format, bits == 8 ? -6 : -2, random);
  for (float& entry : matrix.table) entry = 8 * Signed(random);
  if (format.group.has_zero_points) {
    matrix.zero_points.resize(format.groups());
    for (uint8_t& zero : matrix.zero_points) zero = random() % (1U << bits);
  }
  if (format.group.is_permuted) {
    matrix.input_order.resize(format.columns);
    std::iota(matrix.input_order.begin(), matrix.input_order.end(), 0);
    std::ranges::shuffle(matrix.input_order, random);
  }
  return matrix;
}

}  // namespace conclave::kernels::self_check
