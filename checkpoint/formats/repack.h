// Rearranges packed codes in memory, fast enough to keep up with a disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace conclave::checkpoint {

// Rows that start `stride` bytes apart.
template <typename Byte>
struct Strided {
  Byte* data = nullptr;
  size_t stride = 0;
};

// to[column][row] = from[row][column], for values of 1, 2 or 4 bytes.
void Transpose(Strided<const std::byte> from, size_t rows, size_t columns, size_t value_bytes,
               Strided<std::byte> to);

// For each 8 rows of `width` words, swaps nibble a of row b with nibble b of row a.
void TransposeNibbles(std::span<uint32_t> words, size_t width);

// `from` and `to` have rows of `width` words, and each column of words is a sequence of codes of
// `bits` bits. Code i of a sequence in `to` is code order[i] of that in `from`.
void GatherCodes(std::span<const uint32_t> from, size_t width, int bits,
                 std::span<const int32_t> order, std::span<uint32_t> to);

void FlipSignBits(std::span<std::byte> bytes);
void SwapNibbles(std::span<std::byte> bytes);
// Whether any byte is one of E4M3's two NaN codes.
bool HasFloat8Nan(std::span<const std::byte> bytes);

// The compiler maps these to SSE2 or NEON. Wider vectors would gain little, since memory sets the
// pace.
using FourWords = uint32_t __attribute__((vector_size(16)));

}  // namespace conclave::checkpoint
