#include "checkpoint/formats/repack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/status.h"

namespace conclave::checkpoint {
namespace {

template <typename Value>
Value Load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <typename Value>
void Store(Value value, void* to) {
  std::memcpy(to, &value, sizeof(value));
}

// Calls step(zero, index) along `count` values of type Value. `zero` has the type to work in: four
// words where they fit, and a single value at the end.
template <typename Value, typename Step>
void InVectors(size_t count, Step step) {
  constexpr size_t kLanes = sizeof(FourWords) / sizeof(Value);
  size_t index = 0;
  for (; index + kLanes <= count; index += kLanes) step(FourWords{}, index);
  for (; index < count; ++index) step(Value{}, index);
}

template <typename Change>
void ChangeBytes(std::span<std::byte> bytes, Change change) {
  InVectors<uint8_t>(bytes.size(), [&]<typename Unit>(Unit /*zero*/, size_t index) {
    Store<Unit>(change(Load<Unit>(&bytes[index])), &bytes[index]);
  });
}

void TransposeFourWords(Strided<const std::byte> from, Strided<std::byte> to) {
  const auto row = [&](int index) { return Load<FourWords>(from.data + index * from.stride); };
  const FourWords low01 = __builtin_shufflevector(row(0), row(1), 0, 4, 1, 5);
  const FourWords low23 = __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5);
  const FourWords high01 = __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7);
  const FourWords high23 = __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7);
  Store(__builtin_shufflevector(low01, low23, 0, 1, 4, 5), to.data);
  Store(__builtin_shufflevector(low01, low23, 2, 3, 6, 7), to.data + to.stride);
  Store(__builtin_shufflevector(high01, high23, 0, 1, 4, 5), to.data + 2 * to.stride);
  Store(__builtin_shufflevector(high01, high23, 2, 3, 6, 7), to.data + 3 * to.stride);
}

template <typename Value>
void TransposeTile(Strided<const std::byte> from, size_t rows, size_t columns,
                   Strided<std::byte> to) {
  const auto source = [&](size_t row, size_t column) {
    return from.data + row * from.stride + column * sizeof(Value);
  };
  const auto target = [&](size_t row, size_t column) {
    return to.data + column * to.stride + row * sizeof(Value);
  };
  if (sizeof(Value) == 4 && rows % 4 == 0 && columns % 4 == 0) {
    for (size_t column = 0; column < columns; column += 4) {
      for (size_t row = 0; row < rows; row += 4) {
        TransposeFourWords({source(row, column), from.stride}, {target(row, column), to.stride});
      }
    }
    return;
  }
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < rows; ++row) {
      Store(Load<Value>(source(row, column)), target(row, column));
    }
  }
}

// Strides are often powers of two, so that few rows fit in the cache at once. A tile therefore
// reads and writes whole cache lines, and needs none of them again.
template <typename Value>
void TransposeTiles(Strided<const std::byte> from, size_t rows, size_t columns,
                    Strided<std::byte> to) {
  constexpr size_t kTile = 64 / sizeof(Value);
  for (size_t top = 0; top < rows; top += kTile) {
    for (size_t left = 0; left < columns; left += kTile) {
      TransposeTile<Value>({from.data + top * from.stride + left * sizeof(Value), from.stride},
                           std::min(kTile, rows - top), std::min(kTile, columns - left),
                           {to.data + left * to.stride + top * sizeof(Value), to.stride});
    }
  }
}

// One round of a transposition: swaps the blocks of `Nibbles` nibbles that lie off the diagonal.
template <int Nibbles, uint32_t LowBlocks, typename Unit>
inline void SwapBlocks(std::array<Unit, 8>& rows) {
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if ((row & Nibbles) != 0) continue;
    const Unit difference = ((rows[row] >> (4 * Nibbles)) ^ rows[row + Nibbles]) & LowBlocks;
    rows[row] ^= difference << (4 * Nibbles);
    rows[row + Nibbles] ^= difference;
  }
}

}  // namespace

void Transpose(Strided<const std::byte> from, size_t rows, size_t columns, size_t value_bytes,
               Strided<std::byte> to) {
  if (value_bytes == 1) return TransposeTiles<uint8_t>(from, rows, columns, to);
  if (value_bytes == 2) return TransposeTiles<uint16_t>(from, rows, columns, to);
  CONCLAVE_CHECK(value_bytes == 4);
  TransposeTiles<uint32_t>(from, rows, columns, to);
}

void TransposeNibbles(std::span<uint32_t> words, size_t width) {
  for (size_t first = 0; first < words.size(); first += 8 * width) {
    InVectors<uint32_t>(width, [&]<typename Unit>(Unit /*zero*/, size_t column) {
      uint32_t* const top = &words[first + column];
      std::array<Unit, 8> rows;
#pragma GCC unroll 8
      for (size_t row = 0; row < 8; ++row) rows[row] = Load<Unit>(top + row * width);
      SwapBlocks<4, 0x0000FFFF>(rows);
      SwapBlocks<2, 0x00FF00FF>(rows);
      SwapBlocks<1, 0x0F0F0F0F>(rows);
#pragma GCC unroll 8
      for (size_t row = 0; row < 8; ++row) Store(rows[row], top + row * width);
    });
  }
}

void GatherCodes(std::span<const uint32_t> from, size_t width, int bits,
                 std::span<const int32_t> order, std::span<uint32_t> to) {
  const size_t per_word = 32 / bits;
  const uint32_t mask = (1U << bits) - 1;
  std::ranges::fill(to, 0);
  for (size_t code = 0; code < order.size(); ++code) {
    const uint32_t* const source = &from[order[code] / per_word * width];
    uint32_t* const target = &to[code / per_word * width];
    const auto down = static_cast<int>(order[code] % per_word * bits);
    const auto up = static_cast<int>(code % per_word * bits);
    InVectors<uint32_t>(width, [=]<typename Unit>(Unit /*zero*/, size_t column) {
      const Unit codes = (Load<Unit>(source + column) >> down) & mask;
      Store<Unit>(Load<Unit>(target + column) | (codes << up), target + column);
    });
  }
}

void FlipSignBits(std::span<std::byte> bytes) {
  ChangeBytes(bytes, [](auto unit) { return unit ^ 0x80808080U; });
}

void SwapNibbles(std::span<std::byte> bytes) {
  ChangeBytes(bytes,
              [](auto unit) { return ((unit & 0x0F0F0F0FU) << 4) | ((unit >> 4) & 0x0F0F0F0FU); });
}

bool HasFloat8Nan(std::span<const std::byte> bytes) {
  FourWords carries = {};
  InVectors<uint8_t>(bytes.size(), [&]<typename Unit>(Unit /*zero*/, size_t index) {
    // Only a magnitude of 0x7F carries into the sign bit.
    carries |= (Load<Unit>(&bytes[index]) & 0x7F7F7F7FU) + 0x01010101U;
  });
  return ((carries[0] | carries[1] | carries[2] | carries[3]) & 0x80808080U) != 0;
}

}  // namespace conclave::checkpoint
