#include "kernels/cuda/multiply/code_layout.h"

#include <algorithm>
#include <cstring>
#include <vector>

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
    upload(std::span(batch).first(count * strip_bytes), first * strip_bytes);
  }
}

template <size_t kWidth>
std::vector<std::byte> Transposed(const MatrixFormat& format, const void* groups) {
  // Rows go in bands, so that a line of the result is written all at once.
  constexpr size_t kBandRows = 64;
  const size_t rows = format.row_groups();
  const size_t columns = format.column_groups();
  const size_t stride = PaddedRowGroups(format);
  std::vector<std::byte> transposed(columns * stride * kWidth);
  std::byte* to = transposed.data();
  const auto* from = static_cast<const std::byte*>(groups);
  for (size_t first = 0; first < rows; first += kBandRows) {
    const size_t end = std::min(first + kBandRows, rows);
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = first; row < end; ++row) {
        std::memcpy(to + (column * stride + row) * kWidth, from + (row * columns + column) * kWidth,
                    kWidth);
      }
    }
  }
  return transposed;
}

}  // namespace

void PackCodes(const HostMatrix& from, const UploadPart& upload) {
  const MatrixFormat& format = from.format;
  const PackedSections sections = SectionsOf(format);
  (BitsPerValue(format.encoding) == 4 ? UploadCodes<4> : UploadCodes<8>)(from, upload);
  const size_t width = BytesPerScale(format.group.scale_type);
  const auto transposed = width == 4 ? Transposed<4> : width == 2 ? Transposed<2> : Transposed<1>;
  upload(transposed(format, from.scales.data()), sections.scales);
  if (format.group.has_zero_points) {
    upload(Transposed<1>(format, from.zero_points.data()), sections.zero_points);
  }
  if (format.encoding == Encoding::kTable4) {
    upload(std::as_bytes(std::span(from.table)), sections.table);
  }
  if (format.group.is_permuted) {
    upload(std::as_bytes(std::span(from.input_order)), sections.input_order);
  }
}

}  // namespace conclave::kernels::cuda
