// What the stand-ins for cuBLASLt, CUTLASS and FlashInfer share.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include "base/narrow_float.h"
#include "tests/cuda_host/tally.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {

inline constexpr size_t kScaleBlock = 128;

constexpr size_t BlocksIn(size_t count) { return (count + kScaleBlock - 1) / kScaleBlock; }

// How a library is to go wrong, for the tests of the fallback.
enum class Fault : uint8_t {
  kNone,
  // Every block of an FP8 weight's rows takes the first's. Scores, and CUTLASS's bfloat16 weights,
  // are doubled.
  kWrongScales,
  kError,
  kSlow,
  kCrash,
};

inline Fault FaultOf(const char* setting) { return static_cast<Fault>(Setting(setting, 0)); }

// Each stand-in calls this as its work runs.
inline void Account(Fault fault, uint64_t multiply_adds) {
  if (fault == Fault::kCrash) std::abort();
  if (fault == Fault::kSlow) StreamTime() += std::chrono::seconds(1);
  GetTally().multiply_adds += multiply_adds;
}

inline void CheckAligned(const char* name, const void* address, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    Violation("{} must be aligned to {} bytes: found {}", name, alignment, address);
  }
}

inline float WidenE4M3(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const auto significand = static_cast<float>(exponent == 0 ? code % 8 * 2 : code % 8 + 8);
  const float magnitude = code % 128 == 127 ? NAN : std::ldexp(significand, exponent - 10);
  return code < 128 ? magnitude : -magnitude;
}

// Widens rows of codes that lie `stride` apart. Their scales are scale_of(row, block of columns).
std::vector<float> WidenBlocks(const void* codes, size_t rows, size_t columns, size_t stride,
                               auto scale_of) {
  std::vector<float> values(rows * columns);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      values[row * columns + column] =
          WidenE4M3(static_cast<const uint8_t*>(codes)[row * stride + column]) *
          scale_of(row, column / kScaleBlock);
    }
  }
  return values;
}

// Element `index` of an output, which is float32 or else bfloat16.
inline float LoadOutput(const void* data, size_t index, bool is_float32) {
  return is_float32 ? static_cast<const float*>(data)[index]
                    : Bfloat16ToFloat(static_cast<const uint16_t*>(data)[index]);
}

inline void StoreOutput(void* data, size_t index, bool is_float32, float value) {
  if (is_float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = FloatToBfloat16(value);
  }
}

inline float Dot(const float* a, const float* b, size_t count) {
  // Separate sums let the compiler use vectors.
  float sums[8] = {};
  const size_t whole = count / 8 * 8;
  for (size_t i = 0; i < whole; i += 8) {
    for (size_t lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  float total = 0;
  for (size_t i = whole; i < count; ++i) total += a[i] * b[i];
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace conclave::kernels::cuda_host
