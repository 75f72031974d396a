// The multiply for many rows. A block takes 256 rows of weights and 64 of activations. Each warp
// has two strips of its own, which it copies to shared memory ahead of their use and decodes once;
// with a gate, the second strip is the gate's. When that makes too few tiles to fill the GPU, each
// segment of a tile goes to a block of its own, and the last of them to finish joins their sums.
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpStrips = 2;
constexpr int kFragments = kTiledRows / kFragmentRows;
static_assert(kTiledWeightRows == kThreads / kLanes * kWarpStrips * kStripRows);
static_assert(kTiledRows * kChunkColumns == kThreads * kRunColumns, "a thread loads one run");

// Shared memory holds two steps of activations, then a ring of this many pieces for each thread.
// Together they fit the 99 KB of the smaller cards.
constexpr int kActivationPieces = 2 * kStepChunks * kThreads;
constexpr int kRingPieces = 16;
constexpr size_t kSharedBytes =
    kTileBytes + sizeof(uint4) * (kActivationPieces + kRingPieces * kThreads);

using WarpSums = Sums[kWarpStrips][kFragments];

// Where one of the warp's strips starts among the block's rows of weights.
__device__ int PlaceOfStrip(int strip) {
  return strip * kTiledWeightRows / kWarpStrips + WarpIndex() * kStripRows;
}

// One sweep over the columns.
struct Pass {
  const WeightView* weights[kWarpStrips];
  int first_rows[kWarpStrips];
  bool keeps[kWarpStrips];  // whether the strip's sums are wanted
};

// A lane reads only the pieces that it copied itself, so the ring needs no barrier.
template <typename Decoder>
class WeightRing {
 public:
  static constexpr int kStages = kRingPieces / (kWarpStrips * Decoder::kPieces);

  // A step's pieces of one strip.
  struct Pieces {
    uint4* first;
    __device__ uint4& operator[](int piece) const { return first[piece * kThreads]; }
  };

  __device__ WeightRing(const Pass& pass, StepRange steps)
      : strips_{{*pass.weights[0], pass.first_rows[0]}, {*pass.weights[1], pass.first_rows[1]}},
        steps_(steps) {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      strips_[strip].Advance(steps.first);
      next_scales_[strip] = strips_[strip].LoadScales(steps.first);
    }
  }

  // Steps are requested in order. One that is not wanted still counts as a group of copies.
  __device__ void Request(int step, bool wanted) {
    if (wanted && step < steps_.end) {
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip) {
#pragma unroll
        for (int piece = 0; piece < Decoder::kPieces; ++piece) {
          CopyAsync16(&Slot(step, strip)[piece], strips_[strip].Address(0, piece));
        }
        strips_[strip].Advance(1);
      }
    }
    CommitCopies();
  }

  // Called for each step in turn, before it is decoded. The usual decoders have the
  // registers to load scales one batch ahead.
  __device__ void TakeScales(int step) {
    if (StepsIntoScales(step) != 0) return;
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const int next = min(step + Decoder::kScaleSteps, steps_.end - 1);
      scales_[strip] = strips_[strip].Widen(Decoder::kIsUsual ? next_scales_[strip]
                                                              : strips_[strip].LoadScales(step));
      if (Decoder::kIsUsual) next_scales_[strip] = strips_[strip].LoadScales(next);
    }
  }

  __device__ WeightSpan<Decoder> Decode(int step, int strip, int span) const {
    return {strips_[strip], Slot(step, strip), scales_[strip], StepsIntoScales(step), span};
  }

 private:
  __device__ int StepsIntoScales(int step) const {
    return (step - steps_.first) & (Decoder::kScaleSteps - 1);
  }

  __device__ static Pieces Slot(unsigned step, int strip) {
    const unsigned first = (step % kStages * kWarpStrips + strip) * Decoder::kPieces;
    return {SharedAfterTile<uint4>() + kActivationPieces + first * kThreads + threadIdx.x};
  }

  Decoder strips_[kWarpStrips];
  StepRange steps_;
  typename Decoder::Scales next_scales_[kWarpStrips];
  decltype(strips_[0].Widen(next_scales_[0])) scales_[kWarpStrips] = {};
};

// Thread t keeps run t % 4 of row t / 4 at index t, so a warp reads a fragment in one piece.
__device__ uint4* SharedActivations(unsigned step, int chunk) {
  return SharedAfterTile<uint4>() + (step % 2 * kStepChunks + chunk) * kThreads;
}

template <typename Decoder>
__device__ void MultiplyStep(const WeightRing<Decoder>& ring, int step, int rows, WarpSums& sums) {
  // There are no registers for two spans of several terms.
#pragma unroll(Decoder::kTerms == 1 ? kStepChunks : 1)
  for (int span = 0; span < kStepSpans<Decoder>; ++span) {
    const WeightSpan<Decoder> first = ring.Decode(step, 0, span);
    const WeightSpan<Decoder> second = ring.Decode(step, 1, span);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      // A branch for each fragment would keep their multiplies from overlapping.
      if (fragment > 0 && fragment % 2 == 0 && fragment * kFragmentRows >= rows) break;
      uint4 runs[Decoder::kSpanChunks];
#pragma unroll
      for (int chunk = 0; chunk < Decoder::kSpanChunks; ++chunk) {
        runs[chunk] = SharedActivations(step, span + chunk)[fragment * kLanes + LaneIndex()];
      }
      first.MultiplyInto(sums[0][fragment], runs);
      second.MultiplyInto(sums[1][fragment], runs);
    }
  }
}

// Calls `visit(strip, fragment, index)` for each value of WarpSums.
template <typename Visit>
__device__ void ForEachSum(Visit visit) {
#pragma unroll
  for (int value = 0; value < kWarpStrips * kFragments * 4; ++value) {
    visit(value / 4 % kWarpStrips, value / 4 / kWarpStrips, value % 4);
  }
}

// `steps` are whole segments.
template <typename Decoder>
__device__ __forceinline__ void SumSegments(const Tile& tile, const Pass& pass, StepRange steps,
                                            int segment_steps, WarpSums& totals) {
  constexpr int kStages = WeightRing<Decoder>::kStages;
  const bool has_outputs = pass.first_rows[0] < tile.projection.out.width;
  WeightRing<Decoder> ring(pass, steps);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) ring.Request(steps.first + stage, has_outputs);
  ActivationRow row(tile, *pass.weights[0], ThreadIndex() / 4, steps.first);
  uint4 next[kStepChunks];
  const auto load = [&, is_direct = IsDirect(tile, *pass.weights[0])] {
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      next[chunk] = is_direct ? row.Load<true>(0, chunk) : row.Load<false>(0, chunk);
    }
    row.Advance<false>(1);
  };
  load();

#pragma unroll 1
  for (int first = steps.first; first < steps.end; first += segment_steps) {
    WarpSums sums;
#pragma unroll 1
    for (int step = first; step < min(first + segment_steps, steps.end); ++step) {
      ring.TakeScales(step);
#pragma unroll
      for (int chunk = 0; chunk < kStepChunks; ++chunk) {
        SharedActivations(step, chunk)[threadIdx.x] = next[chunk];
      }
      if (step + 1 < steps.end) load();
      WaitForCopies<kStages - 1>();
      __syncthreads();
      if (has_outputs) MultiplyStep(ring, step, tile.rows, sums);
      ring.Request(step + kStages, has_outputs);
    }
    ForEachSum([&](int strip, int fragment, int index) {
      float& total = totals[strip][fragment].values[index];
      if (pass.keeps[strip]) total = __fadd_rn(total, sums[strip][fragment].values[index]);
    });
  }
}

// A tile's sums pass through shared memory, so that whole lines are stored. The padding spreads a
// warp's values over all the banks.
constexpr int kSumsStride = kTiledWeightRows + 4;
static_assert(kTileBytes + sizeof(float) * kTiledRows * kSumsStride <= kSharedBytes);

__device__ float& SharedSum(int row, int place) {
  return SharedAfterTile<float>()[row * kSumsStride + place];
}

// A pass has one decoder, and one order of inputs.
__device__ bool TakesOnePass(const Tile& tile) {
  const auto& [up, gate] = tile.factors;
  return !tile.gated || (up.format.encoding == gate.format.encoding &&
                         up.decoding == gate.decoding && up.input_order == gate.input_order);
}

// Leaves its result in SharedSum.
__device__ __forceinline__ void SumTile(const Tile& tile, const Tiling& tiling) {
  const Segments& segments = tiling.segments;
  WarpSums totals;
#pragma unroll 1
  for (int turn = 0; turn < (TakesOnePass(tile) ? 1 : 2) && segments.steps > 0; ++turn) {
    const StepRange steps =
        tiling.splits > 1 ? segments[tile.index % segments.count] : StepRange{0, segments.steps};
    const bool is_last = turn == 1 || TakesOnePass(tile);
    const Pass pass{.weights = {&tile.factors[turn], &tile.factors[tile.gated && is_last ? 1 : 0]},
                    .first_rows = {tile.first_output + PlaceOfStrip(0),
                                   tile.first_output + PlaceOfStrip(tile.gated ? 0 : 1)},
                    .keeps = {turn == 0, is_last}};
    WithDecoder(*pass.weights[0], [&](auto decoder) __attribute__((always_inline)) {
      SumSegments<typename decltype(decoder)::type>(tile, pass, steps, segments.steps_each, totals);
    });
    __syncthreads();
  }
  ForEachSum([&](int strip, int fragment, int index) {
    SharedSum(fragment * kFragmentRows + Sums::Row(index),
              PlaceOfStrip(strip) + Sums::Output(index)) = totals[strip][fragment].values[index];
  });
  __syncthreads();
}

// Calls `visit(shared, index)` for the thread's share of the sums, four at a time.
__device__ void ForEachQuad(const Tile& tile, auto visit) {
  constexpr int kRowQuads = kTiledWeightRows / 4;
#pragma unroll 1
  for (int index = ThreadIndex(); index < tile.rows * kRowQuads; index += kThreads) {
    visit(reinterpret_cast<float4&>(SharedSum(index / kRowQuads, index % kRowQuads * 4)), index);
  }
}

// Leaves one segment's SharedSum in `all`, which has room for each block's. In the tile's last
// block to do so, it replaces SharedSum with their total and returns true.
__device__ bool JoinSegments(const Tile& tile, int segments, float4* all, unsigned* tickets) {
  constexpr int kQuads = kTiledSums / 4;
  const int number = tile.index / segments;
  ForEachQuad(tile,
              [&](const float4& sums, int index) { all[tile.index * kQuads + index] = sums; });
  if (!IsLastToArrive(tickets + number, segments)) return false;
  ForEachQuad(tile, [&](float4& shared, int index) {
    float4 loaded[kMaxSegments];
#pragma unroll
    for (int each = 0; each < kMaxSegments; ++each) {
      loaded[each] =
          each < segments ? __ldcg(&all[(number * segments + each) * kQuads + index]) : float4{};
    }
    float4 total{};
#pragma unroll
    for (const float4& sums : loaded) {
      total = {__fadd_rn(total.x, sums.x), __fadd_rn(total.y, sums.y), __fadd_rn(total.z, sums.z),
               __fadd_rn(total.w, sums.w)};
    }
    shared = total;
  });
  __syncthreads();
  return true;
}

// With a gate there are half as many outputs, so two threads share each one's rows.
__device__ void StoreSums(const Tile& tile, int outputs) {
  constexpr int kBatchRows = 8;
  const int place = ThreadIndex() % outputs;
  if (tile.first_output + place >= tile.projection.out.width) return;
  const OutputColumn out(tile, tile.first_output + place);
  const int rows = tile.rows;
#pragma unroll 1
  for (int first = ThreadIndex() / outputs * kBatchRows; first < rows;
       first += kThreads / outputs * kBatchRows) {
    // A load that followed a store would wait its turn, as they might have one address.
    float before[kBatchRows];
#pragma unroll
    for (int index = 0; index < kBatchRows; ++index) {
      before[index] = first + index < rows ? out.Before(first + index) : 0;
    }
#pragma unroll
    for (int index = 0; index < kBatchRows; ++index) {
      if (first + index >= rows) break;
      out.Store(first + index, before[index],
                [&](int factor) { return SharedSum(first + index, factor * outputs + place); });
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    MultiplyTiledKernel(const __grid_constant__ MultiplyJob job, Tiling tiling,
                        float4* segment_sums, unsigned* tickets) {
  ForEachTiledTile(job, tiling, [&](const Tile& tile) __attribute__((always_inline)) {
    SumTile(tile, tiling);
    if (tiling.splits > 1 && !JoinSegments(tile, tiling.splits, segment_sums, tickets)) return;
    StoreSums(tile, tiling.outputs);
  });
}

}  // namespace

void MultiplyTiled(cudaStream_t stream, const MultiplyResources& resources,
                   const MultiplyJob& job) {
  const Tiling tiling = Tiling::Tiled(job, resources.multiprocessors, resources.scratch.bytes);
  Launch(MultiplyTiledKernel, {tiling.blocks, kThreads, kSharedBytes}, stream, job, tiling,
         reinterpret_cast<float4*>(resources.scratch.data), resources.tickets);
}

}  // namespace conclave::kernels::cuda
