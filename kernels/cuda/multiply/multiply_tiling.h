// Cuts a multiply into tiles, and shares them among blocks. Only the device knows how many tiles a
// group's experts have, so a launch has no more blocks than run at once, and they loop.
#pragma once

#include <algorithm>

#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/multiply/weight_view.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

inline constexpr int kMaxSegments = 16;
// Every segment but the last is a multiple of this, which the streamed kernel takes in one trip.
inline constexpr int kTripSteps = 4;

struct StepRange {
  int first = 0;
  int end = 0;
};

// The cut of the columns that fixes the reduction order.
struct Segments {
  int steps = 0;
  int steps_each = 0;
  int count = 0;

  constexpr explicit Segments(int columns)
      : steps(DivideRoundingUp(columns, kStepColumns)),
        steps_each(kTripSteps * std::max(1, DivideRoundingUp(steps, kTripSteps * kMaxSegments))),
        count(std::max(1, DivideRoundingUp(steps, steps_each))) {}

  __device__ StepRange operator[](int segment) const {
    return {segment * steps_each, min((segment + 1) * steps_each, steps)};
  }
};

// The tiled kernel sums so many rows of weights at once, which are half the gate's if there is one.
inline constexpr int kTiledWeightRows = 256;
inline constexpr int kTiledSums = kTiledRows * kTiledWeightRows;

struct Tiling {
  int outputs = 0;       // of one tile
  int output_tiles = 0;  // over all the projections
  int row_tiles = 0;     // with groups, the most that any counts could need
  Segments segments;
  int splits = 1;  // how many blocks share a tile: one, or one for each segment
  unsigned blocks = 0;

  static Tiling Streamed(const MultiplyJob& job, int multiprocessors) {
    Tiling tiling(job, kStripRows, kStreamedRows);
    // A block has a warp for each segment, and a multiprocessor has registers for kMaxSegments.
    tiling.UseAtMost(multiprocessors * (kMaxSegments / tiling.segments.count));
    return tiling;
  }

  static Tiling Tiled(const MultiplyJob& job, int multiprocessors, size_t scratch_bytes) {
    Tiling tiling(job, kTiledWeightRows / job.factors(), kTiledRows);
    if (!job.grouped() && 2 * tiling.tiles() <= multiprocessors &&
        sizeof(float) * kTiledSums * tiling.tiles() * tiling.segments.count <= scratch_bytes) {
      tiling.splits = tiling.segments.count;
    }
    tiling.UseAtMost(multiprocessors);
    return tiling;
  }

 private:
  Tiling(const MultiplyJob& job, int tile_outputs, int tile_rows)
      : outputs(tile_outputs), segments(job.in.width) {
    for (int index = 0; index < job.projection_count; ++index) {
      output_tiles += DivideRoundingUp(job.projections[index].out.width, outputs);
    }
    if (job.grouped()) {
      // An expert's first row opens a tile, and after that only every `tile_rows`-th does.
      const int busy_experts = std::min(job.groups.experts, job.rows);
      row_tiles = busy_experts + (job.rows - busy_experts) / tile_rows;
    } else {
      row_tiles = std::max(job.parts, 1) * DivideRoundingUp(job.rows, tile_rows);
    }
  }

  int64_t tiles() const { return int64_t{output_tiles} * row_tiles; }
  void UseAtMost(int limit) { blocks = std::min<int64_t>(tiles() * splits, limit); }
};

// Some rows, and the matrices that they meet. It lies at the start of shared memory, which spares
// every thread some twenty registers.
struct Tile {
  Values in;
  int64_t in_stride = 0;
  int inputs = 0;
  bool has_direct_input = false;         // whether it is bfloat16, in aligned rows of whole steps
  const int32_t* source_rows = nullptr;  // which rows of `in` to take; null takes them in order
  Projection projection;                 // if it is gated, its biases are pairs, as in ExpertGroups
  int64_t out_stride = 0;
  WeightView factors[2];  // the projection's weight, then the gate
  bool gated = false;
  Gating gating;
  int first_output = 0;  // within the projection
  int matrix = 0;        // its place in the job's table
  int first_row = 0;
  int rows = 0;
  int index = 0;      // among the launch's tiles
  int end_index = 0;  // of the block's, if they are neighbours
};

inline constexpr size_t kTileBytes = 512;
static_assert(sizeof(Tile) <= kTileBytes);

// Shared memory after the tile.
template <typename Value>
__device__ Value* SharedAfterTile() {
  return reinterpret_cast<Value*>(SharedMemory<std::byte>() + kTileBytes);
}

// For a value that all the lanes have. The compiler makes shorter loops once it knows that.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The experts that one lane of a warp looks at.
template <int kRows>
class LaneExperts {
 public:
  __device__ explicit LaneExperts(const ExpertGroups& groups) : offsets_(groups.offsets) {
    const int experts_each = DivideRoundingUp(groups.experts, kLanes);
    first_ = LaneIndex() * experts_each;
    const int end = min(first_ + experts_each, groups.experts);
#pragma unroll 4
    for (int expert = first_; expert < end; ++expert) {
      tiles_ += DivideRoundingUp(RowsOf(expert), kRows);
    }
  }

  __device__ int CountAllTiles() const { return Uniform(WarpReduce(tiles_, Sum())); }

  // The lane whose experts hold the tile fills in its rows.
  __device__ void FindRows(int index, Tile& tile) const {
    const int tiles_so_far = WarpRunningSum(tiles_);
    if (index >= tiles_so_far) return;
    index -= tiles_so_far - tiles_;
    for (int expert = first_; index >= 0; ++expert) {
      const int rows_left = RowsOf(expert) - index * kRows;
      if (rows_left > 0) {
        tile.matrix = expert;
        tile.first_row = __ldg(offsets_ + expert + 1) - rows_left;
        tile.rows = min(rows_left, kRows);
      }
      index -= DivideRoundingUp(RowsOf(expert), kRows);
    }
  }

 private:
  __device__ int RowsOf(int expert) const {
    return __ldg(offsets_ + expert + 1) - __ldg(offsets_ + expert);
  }

  const int32_t* offsets_;
  int first_ = 0;
  int tiles_ = 0;
};

// Called by whole warps.
template <int kRows>
__device__ int CountRowTiles(const MultiplyJob& job, const Tiling& tiling) {
  return job.grouped() ? LaneExperts<kRows>(job.groups).CountAllTiles() : tiling.row_tiles;
}

// Called by a whole warp.
template <int kRows>
__device__ void FindRows(const MultiplyJob& job, int index, Tile& tile) {
  if (job.grouped()) {
    LaneExperts<kRows>(job.groups).FindRows(index, tile);
  } else if (LaneIndex() == 0) {
    const int tiles_each = DivideRoundingUp(job.rows, kRows);
    tile.matrix = index / tiles_each;
    tile.first_row = index % tiles_each * kRows;
    tile.rows = min(job.rows - tile.first_row, kRows);
  }
  __syncwarp();
}

__device__ inline void FillOperands(const MultiplyJob& job, Tile& tile) {
  const int matrix = tile.matrix;
  tile.in = RowOf(job.in, 0);
  tile.in_stride = tile.inputs = job.in.width;
  tile.out_stride = tile.projection.out.width;
  if (job.parts > 0) {
    tile.in = tile.in + matrix * job.in_strides.part;
    tile.in_stride = job.in_strides.row;
    tile.projection.out.data = tile.projection.out.at(matrix * job.out_strides.part);
    tile.out_stride = job.out_strides.row;
  }
  tile.has_direct_input = !tile.in.is_float32() && tile.inputs % kStepColumns == 0 &&
                          tile.in_stride % kRunColumns == 0 &&
                          reinterpret_cast<uintptr_t>(tile.in.data) % sizeof(uint4) == 0;
  tile.source_rows = job.gated_table != nullptr ? job.groups.source_rows : nullptr;
  Matrix gate = job.gate;
  tile.gated = job.gated;
  tile.gating = job.gating;
  if (job.table != nullptr) tile.projection.weight = job.table[matrix];
  if (job.gated_table != nullptr) {
    gate = job.gated_table[matrix].gate;
    tile.gating = Gating::Of(job.gated_table[matrix]);
    tile.projection.weight = job.gated_table[matrix].up;
  }
  if (job.groups.biases != nullptr) {
    tile.projection.bias =
        job.groups.BiasesOf(matrix, (job.gated ? 2 : 1) * tile.projection.out.width);
  }
  tile.factors[0] = WeightView(tile.projection.weight);
  tile.factors[1] = WeightView(gate);
}

// Called by the whole block, once it has finished with the last tile.
template <int kRows>
__device__ const Tile& FindTile(const MultiplyJob& job, const Tiling& tiling, int index,
                                int row_tile, int output_tile) {
  Tile& tile = *SharedMemory<Tile>();
  if (WarpIndex() == 0) FindRows<kRows>(job, row_tile, tile);
  if (ThreadIndex() == 0) {
    tile.index = index;
    for (const Projection* projection = job.projections; output_tile >= 0; ++projection) {
      tile.projection = *projection;
      tile.first_output = output_tile * tiling.outputs;
      output_tile -= DivideRoundingUp(projection->out.width, tiling.outputs);
    }
    FillOperands(job, tile);
  }
  __syncthreads();
  return tile;
}

// The whole block calls `visit(tile, first_output)` for each of its strips, then passes a barrier.
// They are neighbours, so that it seldom needs a new tile.
__device__ __forceinline__ void ForEachStreamedTile(const MultiplyJob& job, const Tiling& tiling,
                                                    auto visit) {
  const unsigned count = CountRowTiles<kStreamedRows>(job, tiling) * tiling.output_tiles;
  const unsigned each = count / gridDim.x;
  const unsigned extra = count % gridDim.x;
  int index = static_cast<int>(blockIdx.x * each + min(blockIdx.x, extra));
  if (each == 0 && blockIdx.x >= extra) return;
  // Little is kept in registers across a visit, which needs all of them.
  int& end = SharedMemory<Tile>()->end_index;
  if (ThreadIndex() == 0) end = index + static_cast<int>(each) + (blockIdx.x < extra ? 1 : 0);
  do {
    const Tile& tile = FindTile<kStreamedRows>(job, tiling, index, index / tiling.output_tiles,
                                               index % tiling.output_tiles);
    bool has_more = true;
#pragma unroll 1
    for (int first = tile.first_output; has_more; first += kStripRows) {
      visit(tile, first);
      index = tile.index + (first - tile.first_output) / kStripRows + 1;
      has_more = index < end && first + kStripRows < tile.projection.out.width;
      __syncthreads();
    }
  } while (index < end);
}

// The whole block calls `visit(tile)` for each of its tiles, then passes a barrier. Their indices
// count the splits of each tile in turn. Blocks sweep the outputs with a band of row tiles at a
// time, so that those which run together find each other's operands in the second-level cache.
__device__ __forceinline__ void ForEachTiledTile(const MultiplyJob& job, const Tiling& tiling,
                                                 auto visit) {
  constexpr int kBandTiles = 8;
  auto index = static_cast<int>(blockIdx.x);
#pragma unroll 1
  while (true) {
    // Nothing is kept in registers across a visit, which needs all of them.
    const int row_tiles = CountRowTiles<kTiledRows>(job, tiling);
    if (index >= row_tiles * tiling.output_tiles * tiling.splits) return;
    const int band_size = kBandTiles * tiling.output_tiles;
    const int in_band = index / tiling.splits % band_size;
    const int first_row_tile = index / tiling.splits / band_size * kBandTiles;
    const int height = min(row_tiles - first_row_tile, kBandTiles);
    const Tile& tile = FindTile<kTiledRows>(job, tiling, index, first_row_tile + in_band % height,
                                            in_band / height);
    visit(tile);
    index = tile.index + static_cast<int>(gridDim.x);
    __syncthreads();
  }
}

// Called by the whole of `count` blocks, and true in the last, which then sees all that the others
// have written. It leaves the ticket at zero, and overwrites a word of SharedAfterTile.
__device__ inline bool IsLastToArrive(unsigned* ticket, unsigned count) {
  __syncthreads();
  unsigned& arrived = *SharedAfterTile<unsigned>();
  if (ThreadIndex() == 0) {
    // With the barriers, these two fences order the whole block's accesses around the count.
    __threadfence();
    arrived = atomicInc(ticket, count - 1);
    __threadfence();
  }
  __syncthreads();
  const bool is_last = arrived == count - 1;
  __syncthreads();
  return is_last;
}

}  // namespace conclave::kernels::cuda
