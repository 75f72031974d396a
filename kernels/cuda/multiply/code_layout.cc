#include "kernels/cuda/multiply/code_layout.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cuda/multiply/scale_widener.h"

namespace conclave::kernels::cuda {
namespace {

// Enough to repay the start of a copy, and few enough to stay in the second-level cache.
constexpr size_t kBatchBytes = 256 << 10;
constexpr int kStepRuns = kStepColumns / kRunColumns;

// Leaves the padding as it finds it.
template <int kBits>
void PackStrip(const HostMatrix& from, int first_row, std::byte* strip) {
  using Step = CodeStep<kBits>;
  constexpr int kRunBytes = kRunColumns * kBits / 8;
  const int columns = from.format.columns;
  const int runs = DivideRoundingUp(columns, kRunColumns);
  for (int row = 0; row < std::min(kStripRows, from.format.rows - first_row); ++row) {
    const std::byte* codes = &from.values[(first_row + row) * from.format.row_bytes()];
    std::byte* to = strip + Step::Offset(row, 0, columns);
    const auto copy = [&](int run) {
      std::memcpy(to + Step::Offset(0, run, columns), codes + run * kRunBytes, kRunBytes);
    };
    for (int step = 0; step < runs / kStepRuns; ++step) {
#pragma GCC unroll 8
      for (int run = 0; run < kStepRuns; ++run) copy(run);
      codes += kStepRuns * kRunBytes;
      to += Step::kStride;
    }
    for (int run = 0; run < runs % kStepRuns; ++run) copy(run);
  }
}

// Puts the codes of each word where CodeStep<4>::Shift says. Padding may be shuffled again.
void SeparateEvenAndOddCodes(std::span<std::byte> codes) {
  for (size_t offset = 0; offset < codes.size(); offset += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &codes[offset], sizeof(word));
    const auto swap = [&word](uint32_t mask, int distance) {
      const uint32_t difference = (word ^ word >> distance) & mask;
      word ^= difference | difference << distance;
    };
    swap(0x00F000F0, 4);
    swap(0x0000FF00, 8);
    std::memcpy(&codes[offset], &word, sizeof(word));
  }
}

template <int kBits>
void UploadCodes(const HostMatrix& from, const UploadPart& upload) {
  const size_t strip_bytes = StripBytes(kBits, from.format.columns);
  const size_t strips = DivideRoundingUp(from.format.rows, kStripRows);
  const size_t batch_strips = std::min(strips, DivideRoundingUp(kBatchBytes, strip_bytes));
  std::vector<std::byte> batch(batch_strips * strip_bytes);
  for (size_t first = 0; first < strips; first += batch_strips) {
    const size_t count = std::min(batch_strips, strips - first);
    for (size_t strip = 0; strip < count; ++strip) {
      PackStrip<kBits>(from, static_cast<int>(first + strip) * kStripRows,
                       &batch[strip * strip_bytes]);
    }
    const std::span packed = std::span(batch).first(count * strip_bytes);
    if (kBits == 4) SeparateEvenAndOddCodes(packed);
    upload(packed, first * strip_bytes);
  }
}

template <size_t kWidth>
std::vector<std::byte> InBands(const MatrixFormat& format, const void* groups) {
  const size_t columns = format.column_groups();
  std::vector<std::byte> banded(PaddedGroups(format) * kWidth);
  const auto* from = static_cast<const std::byte*>(groups);
  for (int row = 0; row < format.row_groups(); ++row, from += columns * kWidth) {
    std::byte* to = banded.data() + FirstGroupPlace(row, columns) * kWidth;
    for (size_t column = 0; column < columns; ++column) {
      std::memcpy(to + column * kStripRows * kWidth, from + column * kWidth, kWidth);
    }
  }
  return banded;
}

int LargestScaleByte(const HostMatrix& matrix) {
  return static_cast<int>(std::ranges::max(matrix.scales));
}

float Float8Unit(const HostMatrix& matrix) {
  constexpr int kLargestFiniteExponent = 254;
  return LargestScaleByte(matrix) + kFloat8Shortfall <= kLargestFiniteExponent ? 1 : 0;
}

float Float4Unit(const HostMatrix& matrix) {
  const float factor = matrix.table[2];
  for (size_t code = 0; code < matrix.table.size(); ++code) {
    const float expected = kFloat4Values[code] * factor;
    // A table that was divided by its factor differs by a rounding or two.
    const bool is_near = std::fabs(matrix.table[code] - expected) <= 0x1p-22F * std::fabs(expected);
    if (!is_near) return 0;
  }
  // An FP8 scale must not be negative.
  const bool has_exponents = matrix.format.group.scale_type == ScaleType::kExponent;
  if (LargestScaleByte(matrix) > (has_exponents ? 128 + kFloat4Headroom : 127)) return 0;
  const float unit = std::ldexp(factor, kFloat4Headroom);
  return std::isfinite(unit) ? unit : 0;
}

void UploadBlockScales(const HostMatrix& matrix, int stride, size_t offset,
                       const UploadPart& upload) {
  const MatrixFormat& format = matrix.format;
  const ScaleWidener widen = ScaleWidener::For(format.group.scale_type);
  const size_t width = BytesPerScale(format.group.scale_type);
  const size_t rows = DivideRoundingUp(format.rows, kScaleBlock);
  std::vector<float> scales(rows * stride);
  for (size_t row = 0; row < rows; ++row) {
    const size_t first = row * kScaleBlock / format.group.rows * format.column_groups();
    for (int block = 0; block < format.columns / kScaleBlock; ++block) {
      const size_t group = first + block * kScaleBlock / format.group.columns;
      uint32_t word = 0;
      std::memcpy(&word, &matrix.scales[group * width], width);
      scales[row * stride + block] = widen(word << (4 - width) * 8);
    }
  }
  upload(std::as_bytes(std::span(scales)), offset);
}

}  // namespace

void PackCodes(const HostMatrix& from, const UploadPart& upload) {
  const MatrixFormat& format = from.format;
  const CodeSections sections = SectionsOf(format);
  (BitsPerValue(format.encoding) == 4 ? UploadCodes<4> : UploadCodes<8>)(from, upload);
  const size_t width = BytesPerScale(format.group.scale_type);
  const auto in_bands = width == 4 ? InBands<4> : width == 2 ? InBands<2> : InBands<1>;
  upload(in_bands(format, from.scales.data()), sections.scales);
  if (format.group.has_zero_points) {
    upload(InBands<1>(format, from.zero_points.data()), sections.zero_points);
  }
  if (format.encoding == Encoding::kTable4) {
    upload(std::as_bytes(std::span(from.table)), sections.table);
  }
  if (format.group.is_permuted) {
    upload(std::as_bytes(std::span(from.input_order)), sections.input_order);
  }
  if (FoldsScales(format)) {
    const float unit = HasFloat4Groups(format) ? Float4Unit(from) : Float8Unit(from);
    upload(std::as_bytes(std::span(&unit, 1)), sections.folded_unit);
  }
  if (IsBlockFloat8(format)) {
    const int blocks = format.columns / kScaleBlock;
    UploadBlockScales(from, blocks, sections.block_scales, upload);
    UploadBlockScales(from, RoundUp(blocks, 4), sections.padded_block_scales, upload);
  }
}

}  // namespace conclave::kernels::cuda
