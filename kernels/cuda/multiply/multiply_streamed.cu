// The multiply for few rows, whose speed is that of reading the weights. A block takes a single
// strip at a time, so that even a small matrix covers the GPU. Each of its warps takes one segment,
// and loads up to 8 KB of it straight into registers before it uses any.
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/multiply/run_epilogue.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

static_assert(kStreamedRows == 2 * kFragmentRows);
constexpr int kTileValues = kStreamedRows * kStripRows;

// Only the usual decoders have a loop of their own for few rows. The first two need IsDirect.
enum class Input : uint8_t { kUpTo8Rows, kUpTo16Rows, kGathered };

// The sums of each warp's segment lie as [factor][warp][row][output].
__device__ float* SharedSums(int factor, int warp) {
  return SharedAfterTile<float>() + (factor * WarpCount() + warp) * kTileValues;
}

// A warp's way through its segment of a strip.
template <typename Decoder, Input kInput>
class SegmentSum {
  static constexpr bool kDirect = kInput != Input::kGathered;

 public:
  __device__ SegmentSum(const Tile& tile, const WeightView& weight, int first_output,
                        StepRange steps)
      : decoder_(weight, first_output),
        rows_{{tile, weight, FragmentRow(), steps.first},
              {tile, weight, kFragmentRows + FragmentRow(), steps.first}},
        has_second_(Decoder::kIsUsual && kDirect ? kInput == Input::kUpTo16Rows
                                                 : tile.rows > kFragmentRows),
        steps_(steps) {
    decoder_.Advance(steps.first);
  }

  __device__ __forceinline__ void SumInto(float* shared) {
    // A lane has registers for 16 pieces.
    constexpr int kSteps = std::min(16 / (Decoder::kPieces * Decoder::kTerms), kTripSteps);
    if constexpr (kDirect && kSteps > 1) TakeTrips<kSteps>();
    if constexpr (kDirect && Decoder::kIsUsual) TakeTrips<2>();
    TakeTrips<1>();
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      float* out = shared + Sums::Row(index) * kStripRows + Sums::Output(index);
      out[0] = sums_[0].values[index];
      out[kFragmentRows * kStripRows] = sums_[1].values[index];
    }
  }

 private:
  // The loads of a trip are unconditional, or the compiler would put each off until its use.
  template <int kSteps>
  __device__ __forceinline__ void TakeTrips() {
#pragma unroll 1
    for (; steps_.first + kSteps <= steps_.end; steps_.first += kSteps) {
      uint4 pieces[kSteps][Decoder::kPieces];
      typename Decoder::Scales scales[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int piece = 0; piece < Decoder::kPieces; ++piece) {
          pieces[step][piece] = __ldg(decoder_.Address(step, piece));
        }
        if (step % Decoder::kScaleSteps == 0)
          scales[step] = decoder_.LoadScales(steps_.first + step);
      }
      // Otherwise the compiler holds some loads back until the first have arrived.
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int steps_before = step % Decoder::kScaleSteps;
#pragma unroll
        for (int span = 0; span < kStepSpans<Decoder>; ++span) {
          const WeightSpan<Decoder> weights(decoder_, pieces[step],
                                            decoder_.Widen(scales[step - steps_before]),
                                            steps_before, span);
          Multiply(weights, 0, step, span);
          if (has_second_) Multiply(weights, 1, step, span);
        }
      }
      decoder_.Advance(kSteps);
      for (ActivationRow& row : rows_) row.Advance<kDirect>(kSteps);
    }
  }

  __device__ void Multiply(const WeightSpan<Decoder>& weights, int fragment, int step, int span) {
    uint4 runs[Decoder::kSpanChunks];
#pragma unroll
    for (int chunk = 0; chunk < Decoder::kSpanChunks; ++chunk) {
      runs[chunk] = rows_[fragment].template Load<kDirect>(step, span + chunk);
    }
    weights.MultiplyInto(sums_[fragment], runs);
  }

  Decoder decoder_;
  ActivationRow rows_[2];
  bool has_second_;
  StepRange steps_;
  Sums sums_[2];
};

// In a function that is not inlined, each load would take two more instructions.
template <bool kDirect>
__device__ __forceinline__ void SumSegment(int factor, int first_output, StepRange steps) {
  const Tile& tile = *SharedMemory<Tile>();
  const WeightView& weight = tile.factors[factor];
  float* shared = SharedSums(factor, WarpIndex());
  WithDecoder(weight, [&](auto identity) __attribute__((always_inline)) {
    using Decoder = decltype(identity)::type;
    if constexpr (kDirect && Decoder::kIsUsual) {
      if (tile.rows <= kFragmentRows) {
        return SegmentSum<Decoder, Input::kUpTo8Rows>(tile, weight, first_output, steps)
            .SumInto(shared);
      }
    }
    constexpr Input kInput = kDirect ? Input::kUpTo16Rows : Input::kGathered;
    SegmentSum<Decoder, kInput>(tile, weight, first_output, steps).SumInto(shared);
  });
}

__device__ void JoinSegments(const Tile& tile, int first_output) {
  const int output = first_output + ThreadIndex() % kStripRows;
  if (output >= tile.projection.out.width) return;
  for (int index = ThreadIndex(); index < tile.rows * kStripRows; index += ThreadCount()) {
    const OutputColumn out(tile, output);
    const int row = index / kStripRows;
    out.Store(row, out.Before(row), [index](int factor) {
      float total = 0;
#pragma unroll 4
      for (int segment = 0; segment < WarpCount(); ++segment) {
        total = __fadd_rn(total, SharedSums(factor, segment)[index]);
      }
      return total;
    });
  }
}

__global__ void __launch_bounds__(kLanes* kMaxSegments, 1)
    MultiplyStreamedKernel(const __grid_constant__ MultiplyJob job, Tiling tiling) {
  ForEachStreamedTile(job, tiling,
                      [&](const Tile& tile, int first_output) __attribute__((always_inline)) {
#pragma unroll 1
                        for (int factor = 0; factor < job.factors(); ++factor) {
                          const StepRange steps = tiling.segments[Uniform(WarpIndex())];
                          if (IsDirect(tile, tile.factors[factor])) {
                            SumSegment<true>(factor, first_output, steps);
                          } else {
                            SumSegment<false>(factor, first_output, steps);
                          }
                        }
                        __syncthreads();
                        JoinSegments(tile, first_output);
                      });
  if (job.epilogue.is_set() && IsLastToArrive(job.epilogue.ticket, gridDim.x)) {
    RunEpilogue(job.epilogue);
  }
}

}  // namespace

void MultiplyStreamed(cudaStream_t stream, int multiprocessors, const MultiplyJob& job) {
  const Tiling tiling = Tiling::Streamed(job, multiprocessors);
  const int segments = tiling.segments.count;
  const size_t shared_bytes = kTileBytes + sizeof(float) * job.factors() * segments * kTileValues;
  Launch(MultiplyStreamedKernel,
         {.grid = tiling.blocks,
          .block = kLanes * segments,
          .shared_bytes = std::max(shared_bytes, job.epilogue.is_set() ? kEpilogueSharedBytes : 0)},
         stream, job, tiling);
}

}  // namespace conclave::kernels::cuda
