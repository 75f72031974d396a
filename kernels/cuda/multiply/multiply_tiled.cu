// The multiply for many rows. A block takes 256 outputs of 64 rows. Each warp has two strips of its
// own, which it copies to shared memory ahead of their use and decodes once. The activations are
// rounded once for the whole block. When that makes too few blocks to fill the GPU, each segment
// gets a block of its own, and a second kernel joins their sums.
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpStrips = 2;
constexpr int kWarpOutputs = kWarpStrips * kStripRows;
constexpr int kTileOutputs = kThreads / kLanes * kWarpOutputs;
constexpr int kTileRows = 64;
constexpr int kFragments = kTileRows / kFragmentRows;
static_assert(kTileRows * kChunkColumns == kThreads * kRunColumns, "a thread rounds one run");

// Shared memory holds two steps of activations, then a ring of this many pieces for each thread.
// Together they fit the 99 KB of the smaller cards.
constexpr int kActivationPieces = 2 * kStepChunks * kThreads;
constexpr int kRingPieces = 16;
constexpr size_t kSharedBytes =
    kTileBytes + sizeof(uint4) * (kActivationPieces + kRingPieces * kThreads);

using WarpSums = Sums[kWarpStrips][kFragments];

__device__ int FirstWarpOutput() { return WarpIndex() * kWarpOutputs; }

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

  __device__ WeightRing(const WeightView& weight, int first_row, int first_step)
      : strips_{{weight, first_row}, {weight, first_row + kStripRows}} {
    strips_[0].Advance(first_step);
    strips_[1].Advance(first_step);
  }

  // Steps are requested in order. One that is not wanted still counts as a group of copies.
  __device__ void Request(int step, bool wanted) {
    if (wanted) {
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

  __device__ void LoadScales(int step) {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip)
      scales_[strip] = strips_[strip].LoadScales(step);
  }

  // Of the step whose scales were loaded last.
  __device__ WeightChunk<Decoder> Decode(int step, int strip, int chunk) const {
    return {strips_[strip], Slot(step, strip), scales_[strip], chunk};
  }

 private:
  __device__ static Pieces Slot(unsigned step, int strip) {
    const unsigned first = (step % kStages * kWarpStrips + strip) * Decoder::kPieces;
    return {SharedAfterTile<uint4>() + kActivationPieces + first * kThreads + threadIdx.x};
  }

  Decoder strips_[kWarpStrips];
  typename Decoder::Scales scales_[kWarpStrips];
};

// Thread t keeps run t % 4 of row t / 4 at index t, so a warp reads a fragment in one piece.
__device__ uint4* SharedActivations(unsigned step, int chunk) {
  return SharedAfterTile<uint4>() + (step % 2 * kStepChunks + chunk) * kThreads;
}

template <typename Decoder>
__device__ void MultiplyStep(const WeightRing<Decoder>& ring, int step, WarpSums& sums) {
  // There are no registers for two chunks of several terms.
#pragma unroll(Decoder::kTerms == 1 ? kStepChunks : 1)
  for (int chunk = 0; chunk < kStepChunks; ++chunk) {
    const WeightChunk<Decoder> first = ring.Decode(step, 0, chunk);
    const WeightChunk<Decoder> second = ring.Decode(step, 1, chunk);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const uint4 activations = SharedActivations(step, chunk)[fragment * kLanes + LaneIndex()];
      first.MultiplyInto(sums[0][fragment], activations);
      second.MultiplyInto(sums[1][fragment], activations);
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
__device__ void SumSegments(const Tile& tile, const WeightView& weight, ActivationRow row,
                            StepRange steps, int segment_steps, WarpSums& totals) {
  constexpr int kStages = WeightRing<Decoder>::kStages;
  const bool has_outputs = HasOutput(tile, FirstWarpOutput());
  WeightRing<Decoder> ring(weight, tile.first_output + FirstWarpOutput(), steps.first);
  const auto request = [&](int step) { ring.Request(step, has_outputs && step < steps.end); };
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) request(steps.first + stage);
  const auto load = [&](int ahead, int chunk) {
    return Decoder::kQuantized && weight.input_order != nullptr ? row.Load<false>(ahead, chunk)
                                                                : row.Load<true>(ahead, chunk);
  };
  ActivationRun next[kStepChunks] = {load(0, 0), load(0, 1)};

#pragma unroll 1
  for (int first = steps.first; first < steps.end; first += segment_steps) {
    WarpSums sums;
#pragma unroll 1
    for (int step = first; step < min(first + segment_steps, steps.end); ++step) {
      ring.LoadScales(step);
#pragma unroll
      for (int chunk = 0; chunk < kStepChunks; ++chunk) {
        SharedActivations(step, chunk)[threadIdx.x] = next[chunk].Rounded();
        next[chunk] = load(1, chunk);
      }
      row.Advance(1);
      WaitForCopies<kStages - 1>();
      __syncthreads();
      if (has_outputs) MultiplyStep(ring, step, sums);
      request(step + kStages);
    }
    ForEachSum([&](int strip, int fragment, int index) {
      float& total = totals[strip][fragment].values[index];
      total = __fadd_rn(total, sums[strip][fragment].values[index]);
    });
  }
}

// A tile's sums pass through shared memory, so that whole lines are stored. The padding spreads a
// warp's values over all the banks.
constexpr int kSumsStride = kTileOutputs + 4;
static_assert(kTileBytes + sizeof(float) * kTileRows * kSumsStride <= kSharedBytes);

__device__ float& SharedSum(int row, int output) {
  return SharedAfterTile<float>()[row * kSumsStride + output];
}

// Leaves its result in SharedSum.
__device__ void SumTile(const Tile& tile, int factor, StepRange steps, int segment_steps) {
  const WeightView& weight = tile.factors[factor];
  const ActivationRow row(tile, weight, ThreadIndex() / 4, steps);
  WarpSums totals;
  WithDecoder(weight.format.encoding, [&](auto decoder) {
    SumSegments<typename decltype(decoder)::type>(tile, weight, row, steps, segment_steps, totals);
  });
  __syncthreads();
  ForEachSum([&](int strip, int fragment, int index) {
    const int output = FirstWarpOutput() + strip * kStripRows + Sums::Output(index);
    SharedSum(fragment * kFragmentRows + Sums::Row(index), output) =
        totals[strip][fragment].values[index];
  });
  __syncthreads();
}

// A gate is summed second, and finds what it multiplies in the output.
__device__ void StoreSums(const Tile& tile, int output, bool is_gate) {
  constexpr int kBatchRows = 16;
  const OutputColumn out(tile, output);
  const int rows = tile.rows;
  const bool reads_output = is_gate || tile.projection.accumulate;
#pragma unroll 1
  for (int first = 0; first < rows; first += kBatchRows) {
    // A load that followed a store would wait its turn, as they might have one address.
    float before[kBatchRows];
#pragma unroll
    for (int index = 0; index < kBatchRows; ++index) {
      before[index] = reads_output && first + index < rows ? out[first + index] : 0;
    }
#pragma unroll
    for (int index = 0; index < kBatchRows; ++index) {
      if (first + index >= rows) break;
      const float sum = SharedSum(first + index, output);
      out[first + index] =
          is_gate ? ApplyGate(tile.gating, sum, before[index]) : out.Finish(sum, before[index]);
    }
  }
}

// The sums of separate segments lie as [factor][segment][row][output tile][output].
__device__ int SegmentSumIndex(const Tiling& tiling, const Tile& tile, int row) {
  return ((tile.first_row + row) * tiling.output_tiles + tile.output_tile) * kTileOutputs +
         ThreadIndex();
}

constexpr int64_t SegmentStride(const MultiplyJob& job, const Tiling& tiling) {
  return int64_t{job.rows} * tiling.output_tiles * kTileOutputs;
}

// With `segment_sums`, blockIdx.y names a factor and one of its segments. Otherwise the block sums
// all of `factor`.
__global__ void __launch_bounds__(kThreads, 1)
    MultiplyTiledKernel(MultiplyJob job, Tiling tiling, int factor, float* segment_sums) {
  const Tile& tile = FindTile<kTileOutputs, kTileRows>(job, tiling);
  if (tile.rows == 0) return;
  const Segments segments = tiling.segments;
  const int part = static_cast<int>(blockIdx.y);
  StepRange steps{0, segments.steps};
  if (segment_sums != nullptr) {
    factor = part / segments.count;
    steps = segments[part % segments.count];
  }
  SumTile(tile, factor, steps, segments.steps_each);

  const int output = ThreadIndex();
  if (!HasOutput(tile, output)) return;
  if (segment_sums == nullptr) return StoreSums(tile, output, /*is_gate=*/factor == 1);
  for (int row = 0; row < tile.rows; ++row) {
    segment_sums[part * SegmentStride(job, tiling) + SegmentSumIndex(tiling, tile, row)] =
        SharedSum(row, output);
  }
}

__global__ void __launch_bounds__(kThreads)
    JoinSegmentsKernel(MultiplyJob job, Tiling tiling, const float* segment_sums) {
  const Tile& tile = FindTile<kTileOutputs, 1>(job, tiling);
  const int output = ThreadIndex();
  if (tile.rows == 0 || !HasOutput(tile, output)) return;
  const float sum = JoinSegments(segment_sums + SegmentSumIndex(tiling, tile, 0),
                                 static_cast<int>(SegmentStride(job, tiling)),
                                 tiling.segments.count, job.gated, tile.gating);
  OutputColumn(tile, output).Store(0, sum);
}

}  // namespace

void MultiplyTiled(cudaStream_t stream, Scratch scratch, int multiprocessors,
                   const MultiplyJob& job) {
  const Tiling tiling(job, kTileOutputs, kTileRows);
  const unsigned parts = job.factors() * tiling.segments.count;
  const bool split = !job.grouped() && parts > 1 &&
                     2 * int64_t{tiling.blocks()} <= multiprocessors &&
                     sizeof(float) * parts * SegmentStride(job, tiling) <= scratch.bytes;
  if (!split) {
    for (int factor = 0; factor < job.factors(); ++factor) {
      Launch(MultiplyTiledKernel, {tiling.blocks(), kThreads, kSharedBytes}, stream, job, tiling,
             factor, nullptr);
    }
    return;
  }
  auto* segment_sums = reinterpret_cast<float*>(scratch.data);
  Launch(MultiplyTiledKernel, {dim3(tiling.blocks(), parts), kThreads, kSharedBytes}, stream, job,
         tiling, 0, segment_sums);
  const Tiling by_row(job, kTileOutputs, 1);
  Launch(JoinSegmentsKernel, {by_row.blocks(), kThreads, kTileBytes}, stream, job, by_row,
         segment_sums);
}

}  // namespace conclave::kernels::cuda
