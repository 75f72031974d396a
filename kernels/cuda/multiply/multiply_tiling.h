// Cuts a multiply into tiles, one for each block.
#pragma once

#include <algorithm>

#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/multiply/weight_view.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

inline constexpr int kMaxSegments = 16;
inline constexpr int kMinSegmentSteps = 4;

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
        steps_each(std::max(kMinSegmentSteps, DivideRoundingUp(steps, kMaxSegments))),
        count(std::max(1, DivideRoundingUp(steps, steps_each))) {}

  __device__ StepRange operator[](int segment) const {
    return {segment * steps_each, min((segment + 1) * steps_each, steps)};
  }
};

struct Tiling {
  int outputs = 0;  // of one tile
  int rows = 0;
  int output_tiles = 0;  // over all the projections
  int row_tiles = 0;     // with groups, the most that any counts could need
  // Blocks sweep the outputs with this many row tiles at a time, so that those which run together
  // find each other's weights and activations in the second-level cache.
  int band = 1;
  Segments segments;

  Tiling(const MultiplyJob& job, int tile_outputs, int tile_rows)
      : outputs(tile_outputs), rows(tile_rows), segments(job.in.width) {
    constexpr int kBandTiles = 8;
    for (int index = 0; index < job.projection_count; ++index) {
      output_tiles += DivideRoundingUp(job.projections[index].out.width, outputs);
    }
    if (job.grouped()) {
      // An expert's first row opens a tile, and after that only every `rows`-th does.
      const int busy_experts = std::min(job.groups.experts, job.rows);
      row_tiles = busy_experts + (job.rows - busy_experts) / rows;
    } else {
      row_tiles = DivideRoundingUp(job.rows, rows);
      band = std::clamp(row_tiles, 1, kBandTiles);
    }
  }

  unsigned blocks() const { return static_cast<unsigned>(output_tiles) * RoundUp(row_tiles, band); }
};

// What a block computes.
struct Tile {
  Rows in;
  const int32_t* source_rows = nullptr;  // which rows of `in` to take; null takes them in order
  Projection projection;
  WeightView factors[2];  // the projection's weight, then the gate
  Gating gating;
  int output_tile = 0;   // among those of all the projections
  int first_output = 0;  // within the projection
  int first_row = 0;
  int rows = 0;  // none if the block is not needed
};

// The tile lies at the start of shared memory, which spares every thread some twenty registers.
inline constexpr size_t kTileBytes = 384;
static_assert(sizeof(Tile) <= kTileBytes);

struct RowTile {
  int expert = 0;
  int first_row = 0;
  int rows = 0;
};

// Called by a whole warp. The lane whose experts hold the tile gets it; the others get no rows.
__device__ inline RowTile FindRowTile(const ExpertGroups& groups, int tile_rows, int index) {
  const int lane = ThreadIndex();
  const int experts_each = DivideRoundingUp(groups.experts, kLanes);
  const int first = lane * experts_each;
  const int end = min(first + experts_each, groups.experts);
  const auto rows_of = [&](int expert) {
    return __ldg(groups.offsets + expert + 1) - __ldg(groups.offsets + expert);
  };
  int own_tiles = 0;
#pragma unroll 4
  for (int expert = first; expert < end; ++expert) {
    own_tiles += DivideRoundingUp(rows_of(expert), tile_rows);
  }
  const int tiles_so_far = WarpRunningSum(own_tiles);
  if (index >= tiles_so_far) return {};
  index -= tiles_so_far - own_tiles;
  for (int expert = first; index >= 0; ++expert) {
    const int rows_left = rows_of(expert) - index * tile_rows;
    if (rows_left > 0) {
      return {expert, __ldg(groups.offsets + expert + 1) - rows_left, min(rows_left, tile_rows)};
    }
    index -= DivideRoundingUp(rows_of(expert), tile_rows);
  }
  return {};
}

template <int kOutputs>
__device__ void FillTile(const MultiplyJob& job, int output_tile, RowTile rows, Tile& tile) {
  int first_output = output_tile * kOutputs;
  // Unless this is unrolled, the job is copied to local memory.
#pragma unroll
  for (const Projection& projection : job.projections) {
    if (first_output < 0) break;
    tile.projection = projection;
    tile.first_output = first_output;
    first_output -= RoundUp(projection.out.width, kOutputs);
  }
  tile.in = job.in;
  tile.source_rows = job.gated_table != nullptr ? job.groups.source_rows : nullptr;
  Matrix gate = job.gate;
  tile.gating = job.gating;
  if (job.table != nullptr) tile.projection.weight = job.table[rows.expert];
  if (job.gated_table != nullptr) {
    gate = job.gated_table[rows.expert].gate;
    tile.gating = Gating::Of(job.gated_table[rows.expert]);
    tile.projection.weight = job.gated_table[rows.expert].up;
  }
  tile.factors[0] = WeightView(tile.projection.weight);
  tile.factors[1] = WeightView(gate);
  tile.output_tile = output_tile;
  tile.first_row = rows.first_row;
  tile.rows = rows.rows;
}

// Called by the whole block. The shape must be the tiling's.
template <int kOutputs, int kRows>
__device__ const Tile& FindTile(const MultiplyJob& job, const Tiling& tiling) {
  Tile& tile = *SharedMemory<Tile>();
  if (WarpIndex() == 0) {
    const int column = static_cast<int>(blockIdx.x / tiling.band);
    const int row_tile =
        column / tiling.output_tiles * tiling.band + static_cast<int>(blockIdx.x % tiling.band);
    RowTile rows;
    if (job.grouped()) {
      rows = FindRowTile(job.groups, kRows, row_tile);
    } else if (threadIdx.x == 0) {
      rows = {0, row_tile * kRows, min(job.rows - row_tile * kRows, kRows)};
    }
    if (threadIdx.x == 0) tile.rows = 0;
    __syncwarp();
    if (rows.rows > 0) FillTile<kOutputs>(job, column % tiling.output_tiles, rows, tile);
  }
  __syncthreads();
  return tile;
}

// Shared memory after the tile.
template <typename Value>
__device__ Value* SharedAfterTile() {
  return reinterpret_cast<Value*>(SharedMemory<std::byte>() + kTileBytes);
}

}  // namespace conclave::kernels::cuda
