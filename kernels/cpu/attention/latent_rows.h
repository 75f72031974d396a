// How the CPU lays out a LatentCache. A page is its rows one after another.
#pragma once

#include <cstddef>

#include "kernels/cpu/attention/live_rows.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cpu {

struct StoredLatent {
  const std::byte* row;
  const LatentRowFormat& format;
};

// Null if the row is not kept.
inline std::byte* FindLatent(const LatentCache& cache, const SequenceRows& sequence, int row) {
  const ptrdiff_t first_page = ptrdiff_t{sequence.table_offset} * cache.pages_per_block;
  const ptrdiff_t page = cache.page_table[first_page + row / cache.page_rows];
  if (page < 0) return nullptr;
  return cache.pages + (page * cache.page_rows + row % cache.page_rows) * cache.format.bytes();
}

// The same for a float32 cache.
inline float* FindFloats(const LatentCache& cache, const SequenceRows& sequence, int row) {
  return reinterpret_cast<float*>(FindLatent(cache, sequence, row));
}

// A token's row: from the step if it is there, and else from what earlier steps have stored.
inline const float* FindToken(Rows step, const LatentCache& past, const SequenceRows& sequence,
                              int position) {
  const int index = position - sequence.first_position;
  return index >= 0 ? step.row(sequence.first_row + index) : FindFloats(past, sequence, position);
}

// The rows that are complete once the token at `position` is there.
inline int CountVisible(const LatentCache& cache, int position) {
  return (position + 1) / cache.tokens_per_row;
}

// An FP8 row holds its scales, then its wide channels, then its codes.
struct Float8RowLayout {
  explicit Float8RowLayout(LatentRowFormat format)
      : narrow_channels(format.width - format.wide_channels),
        wide_offset(sizeof(float) * DivideRoundingUp(narrow_channels, kLatentScaleChannels)),
        codes_offset(wide_offset + sizeof(uint16_t) * format.wide_channels) {}

  int narrow_channels;
  size_t wide_offset;
  size_t codes_offset;
};

void WriteLatent(const float* values, LatentRowFormat format, std::byte* row);

}  // namespace conclave::kernels::cpu
