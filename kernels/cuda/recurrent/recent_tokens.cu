// The operations that read a sequence's last few tokens. No row writes what another reads: the past
// is read only before the step's first position.
#include <cmath>

#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/recurrent/recurrent_kernels.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/gate_math.h"
#include "kernels/ngram_rows.h"

namespace conclave::kernels::cuda {
namespace {

// blockIdx.x is the row, and a thread takes a channel.
__global__ void ConvolveKernel(Rows in, SequenceBatch batch, Convolution convolution, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  const SequenceRows* sequence = FindSequence(batch, row);
  const int channel = static_cast<int>(blockIdx.y) * ThreadCount() + ThreadIndex();
  if (channel >= in.width) return;
  float& result = out.row(row)[channel];
  const float before = convolution.accumulates ? result : 0;
  float sum = 0;
  if (sequence != nullptr) {
    const int position = PositionOfRow(*sequence, row);
    for (int tap = convolution.FirstTap(position); tap < convolution.taps; ++tap) {
      const float* token =
          FindToken(in, convolution.past, *sequence, position - convolution.Reach(tap));
      sum = fmaf(__ldg(convolution.weights + ptrdiff_t{tap} * in.width + channel), token[channel],
                 sum);
    }
    if (float* kept = FindFloats(convolution.past, *sequence, position)) {
      kept[channel] = in.row(row)[channel];
    }
  }
  result = before + sum * Sigmoid(sum);
}

// A block takes one of a token's rows of the table, so all of its reads cross the bus together.
__global__ void LookUpNgramsKernel(NgramLookup lookup, SequenceBatch batch, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y);
  const int width = lookup.table.format.columns;
  const Values target = RowOf(out, row) + ptrdiff_t{index} * width;
  const SequenceRows* sequence = FindSequence(batch, row);
  if (sequence == nullptr) {
    for (int column = ThreadIndex(); column < width; column += ThreadCount())
      target.Store(column, 0);
    return;
  }
  const int own = PositionOfRow(*sequence, row);
  const auto token_at = [&](int position) {
    return position >= sequence->first_position
               ? lookup.tokens[row + position - own]
               : static_cast<int32_t>(*FindFloats(lookup.past, *sequence, position));
  };
  const TableRow values(lookup.table, FindNgramRow(lookup, own, index, token_at));
  for (int column = ThreadIndex(); column < width; column += ThreadCount()) {
    target.Store(column, values[column]);
  }
  if (index != 0 || ThreadIndex() != 0) return;
  if (float* kept = FindFloats(lookup.past, *sequence, own)) {
    *kept = static_cast<float>(lookup.tokens[row]);
  }
}

}  // namespace

void Convolve(cudaStream_t stream, Rows in, SequenceBatch batch, const Convolution& convolution,
              Rows out) {
  const int threads = ThreadsFor(in.width, 256);
  Launch(ConvolveKernel, {dim3(in.count, DivideRoundingUp(in.width, threads)), dim3(threads)},
         stream, in, batch, convolution, out);
}

void LookUpNgrams(cudaStream_t stream, const NgramLookup& lookup, SequenceBatch batch, Rows out) {
  Launch(LookUpNgramsKernel,
         {dim3(out.count, lookup.rows_of_a_token()),
          dim3(ThreadsFor(lookup.table.format.columns, 256))},
         stream, lookup, batch, out);
}

}  // namespace conclave::kernels::cuda
