// The multiply for few rows, whose speed is that of reading the weights. A block takes a single
// strip, so that even a small matrix covers the GPU. Each of its warps takes one segment, and loads
// up to 8 KB of it straight into registers before it uses any.
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

static_assert(kStreamedRows == 2 * kFragmentRows);
constexpr int kTileValues = kStreamedRows * kStripRows;
// A lane has registers for 16 pieces, and most segments are no longer than the shortest.
template <typename Decoder>
constexpr int kStepsInFlight =
    std::clamp(16 / (Decoder::kPieces * Decoder::kTerms), 1, kMinSegmentSteps);

template <typename Decoder, int kSteps>
struct LoadedSteps {
  uint4 pieces[kSteps][Decoder::kPieces];
  typename Decoder::Scales scales[kSteps];

  // Steps past the end are finite and meet zeros, which leaves a sum as it is.
  __device__ LoadedSteps(const Decoder& decoder, StepRange steps) {
    const int steps_left = steps.end - steps.first;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int piece = 0; piece < Decoder::kPieces; ++piece) {
        pieces[step][piece] = step < steps_left ? __ldg(decoder.Address(step, piece)) : uint4{};
      }
      scales[step] = decoder.LoadScales(steps.first + step);
    }
  }

  // Calls `use(weights, step, chunk)`.
  __device__ void ForEachChunk(const Decoder& decoder, auto use) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < kStepChunks; ++chunk) {
        use(WeightChunk<Decoder>(decoder, pieces[step], scales[step], chunk), step, chunk);
      }
    }
  }
};

// The sums of each warp's segment lie as [factor][warp][row][output].
__device__ float* SharedSums(int factor, int warp) {
  return SharedAfterTile<float>() + (factor * WarpCount() + warp) * kTileValues;
}

template <typename Decoder, bool kWide>
__device__ __forceinline__ void SumSegment(const Tile& tile, int factor, StepRange steps) {
  constexpr int kSteps = kWide ? kStepsInFlight<Decoder> : 1;
  // With no decoding to hide the loads of activations, a pass without branches lets them overlap.
  constexpr bool kTwoPasses = kWide && std::is_same_v<Decoder, Bfloat16Decoder>;
  const WeightView& weight = tile.factors[factor];
  Decoder decoder(weight, tile.first_output);
  decoder.Advance(steps.first);
  ActivationRow first_row(tile, weight, FragmentRow(), steps);
  ActivationRow second_row(tile, weight, kFragmentRows + FragmentRow(), steps);
  const bool has_second = tile.rows > kFragmentRows;
  Sums first;
  Sums second;
#pragma unroll 1
  for (; steps.first < steps.end; steps.first += kSteps) {
    const LoadedSteps<Decoder, kSteps> loaded(decoder, steps);
    decoder.Advance(kSteps);
    // Otherwise the compiler holds some loads back until the first have arrived.
    __syncwarp();
    const auto add_second = [&](const auto& weights, int step, int chunk) {
      weights.MultiplyInto(second, second_row.Load<kWide>(step, chunk).Rounded());
    };
    loaded.ForEachChunk(decoder, [&](const auto& weights, int step, int chunk) {
      weights.MultiplyInto(first, first_row.Load<kWide>(step, chunk).Rounded());
      if (!kTwoPasses && has_second) add_second(weights, step, chunk);
    });
    if (kTwoPasses && has_second) loaded.ForEachChunk(decoder, add_second);
    first_row.Advance(kSteps);
    second_row.Advance(kSteps);
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    float* out =
        SharedSums(factor, WarpIndex()) + Sums::Row(index) * kStripRows + Sums::Output(index);
    out[0] = first.values[index];
    out[kFragmentRows * kStripRows] = second.values[index];
  }
}

template <bool kWide>
__device__ __forceinline__ void SumSegmentOf(int factor, StepRange steps) {
  const Tile& tile = *SharedMemory<Tile>();
  WithDecoder(tile.factors[factor].format.encoding, [&](auto decoder) {
    SumSegment<typename decltype(decoder)::type, kWide>(tile, factor, steps);
  });
}

// Inlined, it would make the usual case spill registers.
__device__ __attribute__((noinline)) void SumScatteredSegment(int factor, StepRange steps) {
  SumSegmentOf<false>(factor, steps);
}

__global__ void __launch_bounds__(kLanes* kMaxSegments, 1)
    MultiplyStreamedKernel(MultiplyJob job, Tiling tiling, bool has_aligned_runs) {
  const Tile& tile = FindTile<kStripRows, kStreamedRows>(job, tiling);
  if (tile.rows == 0) return;
#pragma unroll 1
  for (int factor = 0; factor < job.factors(); ++factor) {
    const StepRange steps = tiling.segments[WarpIndex()];
    if (has_aligned_runs && tile.factors[factor].input_order == nullptr) {
      SumSegmentOf<true>(factor, steps);
    } else {
      SumScatteredSegment(factor, steps);
    }
  }
  __syncthreads();

  for (int index = ThreadIndex(); index < tile.rows * kStripRows; index += ThreadCount()) {
    if (!HasOutput(tile, index % kStripRows)) continue;
    const float sum =
        JoinSegments(SharedSums(0, 0) + index, kTileValues, WarpCount(), job.gated, tile.gating);
    OutputColumn(tile, index % kStripRows).Store(index / kStripRows, sum);
  }
}

}  // namespace

void MultiplyStreamed(cudaStream_t stream, const MultiplyJob& job) {
  const Tiling tiling(job, kStripRows, kStreamedRows);
  const int segments = tiling.segments.count;
  Launch(MultiplyStreamedKernel,
         {.grid = tiling.blocks(),
          .block = kLanes * segments,
          .shared_bytes = kTileBytes + sizeof(float) * job.factors() * segments * kTileValues},
         stream, job, tiling, HasAlignedRuns(job.in));
}

}  // namespace conclave::kernels::cuda
