// The register tiles behind every matrix product: weights, attention scores and attention values.
//
// Each lane owns one output and adds its terms in step order, with no horizontal sum. So the shape
// of a tile, which follows from the number of rows, changes no bit of the result.
//
// The right operand is a `Source`, whose outputs come in groups of Source::kVectors vectors:
//   source.Group(index)           gives a small reader for one group;
//   reader.Decode(step, vectors)  gives that group's float32 factors at one step;
//   source.FetchAhead(reader, groups, turn), if it exists, tells a reader what to prefetch in a
//                                 tile of so many groups.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_TILES_INL_H
#undef CONCLAVE_TILES_INL_H
#else
#define CONCLAVE_TILES_INL_H
#endif

#include <algorithm>
#include <span>

#include "base/arithmetic.h"
#include "kernels/cpu/multiply/stream_fetch.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

struct Range {
  int begin = 0;
  int end = 0;

  bool empty() const { return end <= begin; }
};

// sums[row * stride + output] = the sum over the steps of rows[row][step] * source(step, output).
struct Product {
  std::span<const float* const> rows;
  Range groups;
  Range steps;
  float* sums = nullptr;
  int stride = 0;
  bool resume = false;  // continue from the values in `sums`, rather than from zero
};

// A tile's place among those that pass over the same weights. If the first of them did all the
// waiting for memory, memory would be idle during the others. So each fetches a part of what comes
// next, while a tile that is alone fetches just ahead of itself.
struct Turn {
  int index = 0;
  int count = 1;
};

// Prefetches a little at each step. Bursts get a tenth less from memory.
struct Lookahead {
  const std::byte* next;
  ptrdiff_t step_bytes;

  // A tile's part of what this would fetch in `steps`.
  Lookahead PartFor(Turn turn, ptrdiff_t steps) const {
    return {next + steps * step_bytes * turn.index / turn.count,
            DivideRoundingUp(step_bytes, turn.count)};
  }

  template <int MostStepBytes>
  HWY_INLINE void Fetch() {
    FetchFromStream<MostStepBytes>(next);
    next += step_bytes;
  }
};

inline constexpr int kMaxTileRows = 6;
inline constexpr int kMaxTileVectors = 4;

// Tall tiles fill three quarters of the registers with sums. Tiles of one or two rows are wider, to
// hide the latency of a multiply-add. On AMD, more than two streams come from memory more slowly.
template <typename Source>
constexpr int TileGroups(int rows) {
  if (rows > kMaxTileRows) return 1;
  const int vectors = (kRegisters / 8) << std::max(0, 3 - rows);
  return std::min(kMaxTileVectors, vectors) / Source::kVectors;
}

template <int RowCount, typename Source>
HWY_NOINLINE void MultiplyTile(const Source& source, const Product& product, int first_row,
                               int first_group, Turn turn) {
  constexpr int kGroups = TileGroups<Source>(RowCount);
  constexpr int kVectors = Source::kVectors;
  const float* const* rows = &product.rows[first_row];
  // A tile that overhangs the last group computes that group again.
  const auto group = [&](int index) {
    return std::min(first_group + index, product.groups.end - 1);
  };
  const auto place = [&](int row, int vector) {
    return product.sums + (first_row + row) * product.stride +
           (group(vector / kVectors) * kVectors + vector % kVectors) * kLanes;
  };

  decltype(source.Group(0)) readers[kGroups];
  CONCLAVE_UNROLL for (int index = 0; index < kGroups; ++index) {
    readers[index] = source.Group(group(index));
    if constexpr (requires { source.FetchAhead(readers[index], kGroups, turn); }) {
      source.FetchAhead(readers[index], kGroups, turn);
    }
  }
  Vector sums[RowCount][kGroups * kVectors];
  CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
    CONCLAVE_UNROLL for (int vector = 0; vector < kGroups * kVectors; ++vector) {
      sums[row][vector] = product.resume ? Load(place(row, vector)) : Splat(0);
    }
  }

  for (ptrdiff_t step = product.steps.begin; step < product.steps.end; ++step) {
    Vector factors[kGroups * kVectors];
    CONCLAVE_UNROLL for (int index = 0; index < kGroups; ++index) {
      readers[index].Decode(step, &factors[index * kVectors]);
    }
    CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
      const Vector input = Splat(rows[row][step]);
      CONCLAVE_UNROLL for (int vector = 0; vector < kGroups * kVectors; ++vector) {
        sums[row][vector] = hn::MulAdd(input, factors[vector], sums[row][vector]);
      }
    }
  }

  CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
    CONCLAVE_UNROLL for (int vector = 0; vector < kGroups * kVectors; ++vector) {
      Store(sums[row][vector], place(row, vector));
    }
  }
}

// All the rows pass over a few groups while those are in cache. The rows are shared evenly among
// the tiles, which leaves no short, slow tile at the end and gives all of them one width.
template <typename Source>
void Multiply(const Source& source, const Product& product) {
  static constexpr decltype(&MultiplyTile<1, Source>) kTiles[kMaxTileRows] = {
      MultiplyTile<1, Source>, MultiplyTile<2, Source>, MultiplyTile<3, Source>,
      MultiplyTile<4, Source>, MultiplyTile<5, Source>, MultiplyTile<6, Source>};
  const int rows = static_cast<int>(product.rows.size());
  // One narrow tile computes while the weights arrive, which two that take turns do only in part.
  if constexpr (kRegisters == 32 && requires { &Source::FetchAhead; }) {
    if (rows == 7 || rows == 8) {
      const auto tile = rows == 7 ? MultiplyTile<7, Source> : MultiplyTile<8, Source>;
      for (int group = product.groups.begin; group < product.groups.end; ++group) {
        tile(source, product, 0, group, {});
      }
      return;
    }
  }
  const int tiles = DivideRoundingUp(rows, kMaxTileRows);
  const int height = rows / tiles;
  const int taller_tiles = rows % tiles;
  for (int group = product.groups.begin; group < product.groups.end;
       group += TileGroups<Source>(height)) {
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = height + (tile < taller_tiles ? 1 : 0);
      kTiles[count - 1](source, product, row, group, {tile, tiles});
      row += count;
    }
  }
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
