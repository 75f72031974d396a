// Multiplies rounded activations by 4-bit codes, as integers.
//
// A span is 16 or 32 columns that share the scales of both. Its sum is exact, and each lane adds
// its output's spans in order, so the shape of a tile changes no bit of the result.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_INTEGER_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_INTEGER_MULTIPLY_INL_H
#undef CONCLAVE_INTEGER_MULTIPLY_INL_H
#else
#define CONCLAVE_INTEGER_MULTIPLY_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include <hwy/cache_control.h>

#include "kernels/cpu/multiply/byte_dots-inl.h"
#include "kernels/cpu/multiply/code_panels-inl.h"
#include "kernels/cpu/multiply_job.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

inline constexpr int kLargestInput = 127;

HWY_INLINE void RoundBlock(const float* inputs, RoundedBlock& block) {
  // Magnitudes are compared as integers, among which NaN is the greatest. The floor keeps the
  // scale's inverse finite.
  auto magnitudes = hn::BitCast(Words(), Splat(0x1p-100F));
  CONCLAVE_UNROLL for (int index = 0; index < kRoundedColumns; index += kLanes) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(Words(), hn::Abs(Load(inputs + index))));
  }
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(Words(), magnitudes)));
  const Vector inverse = Splat(kLargestInput / largest);
  const float scale = largest / kLargestInput;
  CONCLAVE_UNROLL for (int half = 0; half < 2; ++half) {
    auto sum = hn::Zero(Words());
    CONCLAVE_UNROLL for (int lane = 0; lane < kHalfBlockColumns; lane += kLanes) {
      const int index = half * kHalfBlockColumns + lane;
      const auto codes = hn::NearestInt(hn::Mul(Load(inputs + index), inverse));
      const hn::Rebind<int8_t, Floats> narrow;
      hn::StoreU(hn::DemoteTo(narrow, codes), narrow, &block.codes[index]);
      sum = hn::Add(sum, codes);
    }
    block.half_sums[half] = scale * static_cast<float>(hn::GetLane(hn::SumOfLanes(Words(), sum)));
  }
  block.scale = scale;
  block.sum = block.half_sums[0] + block.half_sums[1];
}

inline void RoundRow(const float* inputs, std::span<RoundedBlock> blocks) {
  for (RoundedBlock& block : blocks) {
    RoundBlock(inputs, block);
    inputs += kRoundedColumns;
  }
}

enum class CodeKind : uint8_t { kSymmetric, kWithZeroPoints, kTable };

// One panel's part of a product: sums[row * stride + output], which must start as zeros.
struct IntegerProduct {
  const RoundedBlock* const* rows;
  float* sums;
  int stride;

  const std::byte* codes;
  const std::byte* scales;
  const std::byte* zero_points;
  const WholeTable* table;
  ScaleType scale_type;
  int columns;
  int group_columns;
  bool is_last_panel;
};

// How a matrix's spans are summed. No code is more than twice kZero.
template <typename DotsKind, CodeKind Kind, int Columns>
struct SpansOf {
  using Dots = DotsKind;
  static constexpr CodeKind kKind = Kind;
  static constexpr int kColumns = Columns;
  static constexpr int kZero = Kind == CodeKind::kTable ? WholeTable::kZero : 8;
  static constexpr bool kCanOverflow = Columns / 2 * 2 * kZero * kLargestInput > Dots::kLargestSum;
};

// Vectors [first_vector, first_vector + Vectors) of a panel, for RowCount rows.
template <typename Spans, int RowCount, int Vectors>
class IntegerTile {
 public:
  static HWY_NOINLINE void Run(const IntegerProduct& shared, int first_vector, Turn turn) {
    // A copy that the stores to the sums cannot alias.
    IntegerProduct product = shared;
    const ptrdiff_t scale_bytes = BytesPerScale(product.scale_type);
    const bool fetches_next_panel = turn.count > 1 && !product.is_last_panel;
    const int columns_ahead = fetches_next_panel ? product.columns : kPrefetchBytes / kColumnBytes;
    const ptrdiff_t scales_ahead =
        std::max(kLeastGroupsAhead, columns_ahead / product.group_columns) * kCodePanelRows;
    Lookahead ahead{product.codes + ptrdiff_t{columns_ahead} * kColumnBytes, kRunBytes};
    if (fetches_next_panel) ahead = ahead.PartFor(turn, product.columns / kCodeRun);

    product.codes += first_vector * kVectorBytes;
    product.scales += first_vector * kLanes * scale_bytes;
    product.zero_points += first_vector * kLanes;
    product.sums += first_vector * kLanes;
    for (int column = 0, group_end = product.group_columns; column < product.columns;) {
      hwy::Prefetch(product.scales + scales_ahead * scale_bytes);
      hwy::Prefetch(product.scales + scales_ahead * scale_bytes + kLineBytes);
      if constexpr (Spans::kKind == CodeKind::kWithZeroPoints) {
        hwy::Prefetch(product.zero_points + scales_ahead);
      }
      AddSpan(product, column, ahead);
      column += Spans::kColumns;
      if (column < group_end) continue;
      group_end += product.group_columns;
      product.scales += kCodePanelRows * scale_bytes;
      product.zero_points += kCodePanelRows;
    }
  }

 private:
  using Dots = typename Spans::Dots;
  static constexpr int kLeastGroupsAhead = 8;
  static constexpr int kColumnBytes = kCodePanelRows / 2;
  static constexpr int kRunBytes = kCodeRun * kColumnBytes;

  using Totals = hn::Vec<Words>[RowCount][Vectors];

  static HWY_INLINE void AddSpan(const IntegerProduct& product, size_t first, Lookahead& ahead) {
    const RoundedBlock* blocks[RowCount];
    Totals totals;
    CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
      blocks[row] = product.rows[row] + first / kRoundedColumns;
      CONCLAVE_UNROLL for (auto& total : totals[row]) total = hn::Zero(Words());
    }
    const std::byte* codes = product.codes + first / kCodeRun * kRunBytes;
    const size_t begin = Spans::kColumns == kRoundedColumns ? 0 : first % kRoundedColumns;
    CONCLAVE_UNROLL for (int run = 0; run < Spans::kColumns / kCodeRun; ++run, codes += kRunBytes) {
      ahead.Fetch<kRunBytes>();
      AddQuad<0>(product, codes, blocks, begin + run * kCodeRun, totals);
      AddQuad<kQuadColumns>(product, codes, blocks, begin + run * kCodeRun, totals);
    }
    Scale(product, blocks, begin, totals);
  }

  // Columns [First, First + 4) of the run that starts at `column` of the blocks.
  template <int First>
  static HWY_INLINE void AddQuad(const IntegerProduct& product, const std::byte* codes,
                                 const RoundedBlock* const* blocks, size_t column, Totals& totals) {
    hn::Vec<Bytes> weights[Vectors];
    CONCLAVE_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
      weights[vector] = LoadNibbles(codes, First, vector);
      if constexpr (Spans::kKind == CodeKind::kTable) {
        const auto steps = hn::LoadDup128(Bytes(), product.table->steps.data());
        weights[vector] = hn::TableLookupBytes(steps, weights[vector]);
      }
    }
    CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
      int32_t quad = 0;
      std::memcpy(&quad, blocks[row]->codes.data() + column + First, sizeof quad);
      const auto inputs = hn::Set(Words(), quad);
      CONCLAVE_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        totals[row][vector] = Dots::Add(totals[row][vector], weights[vector], inputs);
      }
    }
  }

  static HWY_INLINE Vector Zeros(const IntegerProduct& product, int vector) {
    if constexpr (Spans::kKind == CodeKind::kWithZeroPoints) {
      return hn::ConvertTo(Floats(), LoadWidenedBytes(product.zero_points + vector * kLanes));
    } else {
      return Splat(Spans::kZero);
    }
  }

  static HWY_INLINE void Scale(const IntegerProduct& product, const RoundedBlock* const* blocks,
                               size_t begin, const Totals& totals) {
    Vector scales[Vectors];
    WithScales(product.scale_type, product.scales, [&](auto load) HWY_ATTR {
      CONCLAVE_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        scales[vector] = load(vector * kLanes);
        if constexpr (Spans::kKind == CodeKind::kTable) {
          scales[vector] = hn::Mul(scales[vector], Splat(product.table->unit));
        }
      }
    });
    constexpr bool kWhole = Spans::kColumns == kRoundedColumns;
    CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
      const RoundedBlock& block = *blocks[row];
      const Vector scale = Splat(block.scale);
      const Vector sum = Splat(kWhole ? block.sum : block.half_sums[begin / kHalfBlockColumns]);
      CONCLAVE_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        const Vector total = hn::ConvertTo(Floats(), Dots::Finish(totals[row][vector]));
        const Vector term = hn::MulSub(total, scale, hn::Mul(Zeros(product, vector), sum));
        float* place = product.sums + row * product.stride + vector * kLanes;
        Store(hn::MulAdd(term, scales[vector], Load(place)), place);
      }
    }
  }
};

template <typename Spans, int RowCount>
void MultiplyIntegerRows(const IntegerProduct& product, Turn turn) {
  constexpr int kVectors = kRegisters == 32 || RowCount <= 2 ? kCodePanelVectors : 2;
  constexpr int kParts = kCodePanelVectors / kVectors;
  for (int part = 0; part < kParts; ++part) {
    IntegerTile<Spans, RowCount, kVectors>::Run(product, part * kVectors,
                                                {turn.index * kParts + part, turn.count * kParts});
  }
}

template <typename Spans>
void MultiplySpans(IntegerProduct product, int rows) {
  static_assert(!Spans::kCanOverflow);
  static constexpr std::array kTiles = {
      MultiplyIntegerRows<Spans, 1>, MultiplyIntegerRows<Spans, 2>, MultiplyIntegerRows<Spans, 3>,
      MultiplyIntegerRows<Spans, 4>, MultiplyIntegerRows<Spans, 5>};
  const int tiles = DivideRoundingUp(rows, std::ssize(kTiles));
  for (int tile = 0; tile < tiles; ++tile) {
    const int count = DivideRoundingUp(rows, tiles - tile);
    kTiles[count - 1](product, {tile, tiles});
    product.rows += count;
    product.sums += count * product.stride;
    rows -= count;
  }
}

template <typename Dots>
void MultiplyIntegerPanel(const MatrixFormat& format, const IntegerProduct& product, int rows) {
  using enum CodeKind;
  if (format.encoding == Encoding::kInt4) {
    return format.group.has_zero_points
               ? MultiplySpans<SpansOf<Dots, kWithZeroPoints, kRoundedColumns>>(product, rows)
               : MultiplySpans<SpansOf<Dots, kSymmetric, kRoundedColumns>>(product, rows);
  }
  using WholeBlocks = SpansOf<Dots, kTable, kRoundedColumns>;
  if constexpr (!WholeBlocks::kCanOverflow) {
    if (product.group_columns % kRoundedColumns == 0)
      return MultiplySpans<WholeBlocks>(product, rows);
  }
  MultiplySpans<SpansOf<Dots, kTable, kHalfBlockColumns>>(product, rows);
}

inline bool TakesRoundedInputs(const Matrix& matrix) {
  return SuitsRoundedInputs(matrix.format) &&
         (matrix.format.encoding != Encoding::kTable4 || WholeTableOf(matrix).unit != 0);
}

// sums[row * stride + output] = the product of rows[row] with each output of `panels`. The rows are
// in the order of the matrix's columns.
inline void MultiplyIntegers(const Matrix& matrix, Range panels,
                             std::span<const RoundedBlock* const> rows, float* sums, int stride) {
  const MatrixFormat& format = matrix.format;
  const PackedSections sections = SectionsOf(format);
  const int count = static_cast<int>(rows.size());
  std::fill_n(sums, count * stride, 0.0F);
  for (size_t panel = panels.begin; panel < size_t{1} * panels.end; ++panel) {
    const size_t first_group = panel * format.column_groups() * kCodePanelRows;
    const IntegerProduct product{
        .rows = rows.data(),
        .sums = sums + (panel - panels.begin) * kCodePanelRows,
        .stride = stride,
        .codes = matrix.data + panel * kCodePanelRows * format.row_bytes(),
        .scales =
            matrix.data + sections.scales + first_group * BytesPerScale(format.group.scale_type),
        .zero_points = matrix.data + sections.zero_points + first_group,
        .table = &WholeTableOf(matrix),
        .scale_type = format.group.scale_type,
        .columns = format.columns,
        .group_columns = std::min(format.group.columns, format.columns),
        .is_last_panel = (panel + 1) * kCodePanelRows >= size_t{1} * format.rows};
    WithDots([&]<typename Dots>(Dots)
                 HWY_ATTR { MultiplyIntegerPanel<Dots>(format, product, count); });
  }
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
