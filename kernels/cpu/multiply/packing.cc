// Puts weights into panels, and reads single rows back out.
#include <algorithm>
#include <bit>
#include <cmath>
#include <new>
#include <span>

#include "base/status.h"
#include "kernels/cpu/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/multiply/packing.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/multiply/code_panels-inl.h"
#include "kernels/cpu/multiply/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

// Transposes the 16 bytes at `column` of as many rows as make a square.
template <int Height, typename Bits>
HWY_INLINE void TransposeSquare(const Bits* const* rows, int column, Bits* to) {
  constexpr int kSide = 16 / sizeof(Bits);
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  const hn::Full128<Bits> tag;
  hn::Vec<decltype(tag)> lines[kSide];
  CONCLAVE_UNROLL for (int line = 0; line < kSide; ++line) {
    lines[line] = hn::LoadU(tag, rows[line] + column);
  }
  // Each perfect shuffle moves one bit of the row index into the column index.
  CONCLAVE_UNROLL for (int round = 0; round < kRounds; ++round) {
    hn::Vec<decltype(tag)> shuffled[kSide];
    CONCLAVE_UNROLL for (int line = 0; line < kSide / 2; ++line) {
      shuffled[2 * line] = hn::InterleaveLower(tag, lines[line], lines[line + kSide / 2]);
      shuffled[2 * line + 1] = hn::InterleaveUpper(tag, lines[line], lines[line + kSide / 2]);
    }
    CONCLAVE_UNROLL for (int line = 0; line < kSide; ++line) lines[line] = shuffled[line];
  }
  CONCLAVE_UNROLL for (int line = 0; line < kSide; ++line) {
    hn::StoreU(lines[line], tag, to + line * Height);
  }
}

// Writes one panel of `from`, which has `row_count` rows, column after column. The last panel is
// padded with copies of the last row, whose products nothing reads.
template <int Height, typename Bits>
void Interleave(std::span<const std::byte> from, int row_count, int panel, std::byte* packed,
                Encoding row_order = Encoding::kFloat32) {
  constexpr int kSide = 16 / sizeof(Bits);
  const ptrdiff_t columns = from.size() / sizeof(Bits) / row_count;
  const Bits* rows[Height];
  for (int place = 0; place < Height; ++place) {
    const int row = std::min(panel * Height + RowStoredAt(row_order, place), row_count - 1);
    rows[place] = reinterpret_cast<const Bits*>(from.data()) + row * columns;
  }
  Bits* to = reinterpret_cast<Bits*>(packed) + panel * columns * Height;
  int column = 0;
  for (; column + kSide <= columns; column += kSide, to += kSide * Height) {
    for (int place = 0; place < Height; place += kSide) {
      TransposeSquare<Height>(&rows[place], column, to + place);
    }
  }
  for (; column < columns; ++column) {
    for (const Bits* row : rows) *to++ = row[column];
  }
}

void InterleaveCodePanel(size_t unit_bytes, std::span<const std::byte> from, int row_count,
                         int panel, std::byte* packed) {
  if (unit_bytes == 4) return Interleave<kCodePanelRows, uint32_t>(from, row_count, panel, packed);
  if (unit_bytes == 2) return Interleave<kCodePanelRows, uint16_t>(from, row_count, panel, packed);
  Interleave<kCodePanelRows, uint8_t>(from, row_count, panel, packed);
}

// Exchanges the bits under `mask` with those Distance above them.
template <int Distance>
HWY_INLINE hn::Vec<Words> SwapBits(hn::Vec<Words> words, int32_t mask) {
  const auto change =
      hn::And(hn::Xor(words, hn::ShiftRight<Distance>(words)), hn::Set(Words(), mask));
  return hn::Xor(words, hn::Or(change, hn::ShiftLeft<Distance>(change)));
}

// Takes the codes of each word from the order 01234567 to 04152637.
void SeparateQuads(std::byte* codes, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kVectorBytes) {
    auto* words = reinterpret_cast<int32_t*>(codes + offset);
    hn::StoreU(SwapBits<4>(SwapBits<8>(hn::LoadU(Words(), words), 0x0000FF00), 0x00F000F0), Words(),
               words);
  }
}

WholeTable FindWholeTable(const std::array<float, 16>& table) {
  const auto magnitude = [](float entry) { return std::abs(entry); };
  WholeTable whole{.unit = magnitude(std::ranges::max(table, {}, magnitude)) / WholeTable::kZero};
  for (size_t code = 0; code < table.size(); ++code) {
    const float multiple = table[code] / whole.unit;
    // Entries were rounded when a scale for the whole matrix went into them.
    const bool is_whole = std::abs(multiple - std::round(multiple)) <= 0x1p-18F;
    if (!is_whole) return {};
    whole.steps[code] = static_cast<uint8_t>(std::lround(multiple) + WholeTable::kZero);
  }
  return whole;
}

// All that does not belong to one panel.
void PackSharedParts(const HostMatrix& from, const PackedSections& sections, std::byte* packed) {
  const Grouping& group = from.format.group;
  const auto copy = [&](const auto& part, size_t offset) {
    std::ranges::copy(std::as_bytes(std::span(part)), packed + offset);
  };
  if (group.rows > 1) copy(from.scales, sections.scales);
  if (group.rows > 1 && group.has_zero_points) copy(from.zero_points, sections.zero_points);
  if (group.is_permuted) copy(from.input_order, sections.input_order);
  const auto table = std::as_bytes(std::span(from.table));
  for (size_t index = 0; index < table.size(); ++index) {
    packed[sections.table + index % sizeof(float) * from.table.size() + index / sizeof(float)] =
        table[index];
  }
  new (packed + sections.end) WholeTable(FindWholeTable(from.table));
}

void PackCodePanel(const HostMatrix& from, int panel, std::byte* packed) {
  const MatrixFormat& format = from.format;
  const PackedSections sections = SectionsOf(format);
  if (panel == 0) PackSharedParts(from, sections, packed);
  InterleaveCodePanel(format.encoding == Encoding::kFloat8 ? 2 : 4, from.values, format.rows, panel,
                      packed);
  const size_t panel_bytes = kCodePanelRows * format.row_bytes();
  if (BitsPerValue(format.encoding) == 4) SeparateQuads(packed + panel * panel_bytes, panel_bytes);
  if (format.group.rows > 1) return;
  InterleaveCodePanel(BytesPerScale(format.group.scale_type), from.scales, format.rows, panel,
                      packed + sections.scales);
  if (!format.group.has_zero_points) return;
  InterleaveCodePanel(1, std::as_bytes(std::span(from.zero_points)), format.rows, panel,
                      packed + sections.zero_points);
}

int PanelRows(const MatrixFormat& format) {
  return format.is_quantized() ? kCodePanelRows : kPanelRows;
}

size_t CountBytes(const MatrixFormat& format) {
  if (format.is_quantized()) return SectionsOf(format).end + sizeof(WholeTable);
  return format.row_bytes() * RoundUp(format.rows, kPanelRows);
}

void PackPanel(const HostMatrix& from, int panel, std::byte* packed) {
  const MatrixFormat& format = from.format;
  if (format.is_quantized()) {
    PackCodePanel(from, panel, packed);
  } else if (format.encoding == Encoding::kFloat32) {
    Interleave<kPanelRows, uint32_t>(from.values, format.rows, panel, packed);
  } else {
    Interleave<kPanelRows, uint16_t>(from.values, format.rows, panel, packed, format.encoding);
  }
}

void UnpackCodeRow(const Matrix& matrix, int row, float scale, float* out) {
  CodeReader reader(matrix);
  const int32_t* order = InputOrderOf(matrix);
  DecodedChunk chunk;
  for (int column = 0; column < matrix.format.columns; ++column) {
    if (column % kChunkColumns == 0) {
      reader.Seek(column);
      chunk.Fill(reader, row / kCodePanelRows);
    }
    out[order != nullptr ? order[column] : column] =
        scale * chunk.values[column % kChunkColumns * kCodePanelRows + row % kCodePanelRows];
  }
}

void UnpackRow(const Matrix& matrix, int row, float scale, float* out) {
  if (matrix.format.is_quantized()) return UnpackCodeRow(matrix, row, scale, out);
  WithPanels(matrix, row / kPanelRows, [&](const auto& panels) HWY_ATTR {
    auto reader = panels.Group(0);
    for (int column = 0; column < matrix.format.columns; ++column) {
      Vector vectors[2];
      reader.Decode(column, vectors);
      float values[kPanelRows];
      Store(vectors[0], values);
      Store(vectors[1], values + kLanes);
      out[column] = scale * values[row % kPanelRows];
    }
  });
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(PanelRows);
HWY_EXPORT(CountBytes);
HWY_EXPORT(PackPanel);
HWY_EXPORT(UnpackRow);

size_t CpuDevice::PackedBytes(const MatrixFormat& format) const {
  return RoundUp(HWY_DYNAMIC_DISPATCH(CountBytes)(format), kDeviceAlignment);
}

Matrix CpuDevice::PackMatrix(const HostMatrix& from, std::byte* to) {
  CONCLAVE_CHECK(IsComplete(from));
  const int panel_rows = HWY_DYNAMIC_DISPATCH(PanelRows)(from.format);
  pool_.ForEach(DivideRoundingUp(from.format.rows, panel_rows),
                int64_t{panel_rows} * from.format.columns,
                [&](int panel) { HWY_DYNAMIC_DISPATCH(PackPanel)(from, panel, to); });
  return {from.format, to};
}

void CpuDevice::Embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) {
  pool_.ForEach(out.count, int64_t{16} * out.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(UnpackRow)(table, tokens[row], scale, out.row(row));
  });
}

}  // namespace conclave::kernels::cpu
#endif
