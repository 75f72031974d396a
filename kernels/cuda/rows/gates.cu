#include <cmath>

#include "kernels/cuda/rows/gates.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/gate_math.h"

namespace conclave::kernels::cuda {
namespace {

// The size of such a block follows from the width alone, and so does its order of summation.
LaunchShape BlockPerRun(int runs, int width) {
  return {dim3(runs), dim3(ThreadsFor(width / 4, 256)), kCollectiveBytes};
}

// blockIdx.x is the row, and a thread has ChannelOfThread, which may lie beyond it.
LaunchShape ThreadPerValue(int rows, int width) {
  const int threads = ThreadsFor(width, 256);
  return {dim3(rows, DivideRoundingUp(width, threads)), dim3(threads)};
}

__device__ int ChannelOfThread() {
  return static_cast<int>(blockIdx.y) * ThreadCount() + ThreadIndex();
}

// A block takes a head.
__global__ void NormAndGateKernel(Rows in, HeadNorm norm, Rows out) {
  const int size = norm.head_size;
  const ptrdiff_t start = ptrdiff_t{blockIdx.x} * size;
  const Values values = RowOf(in, 0) + start;
  const auto sum = [&](auto term) {
    float own = 0;
    for (int index = ThreadIndex(); index < size; index += ThreadCount())
      own += term(values[index]);
    return BlockReduce(own, Sum());
  };
  float mean = 0;
  if (norm.kind == HeadNorm::Kind::kLayer) {
    mean = sum([](float value) { return value; }) / static_cast<float>(size);
  }
  float scale = 1;
  if (norm.kind != HeadNorm::Kind::kNone) {
    const float squares = sum([mean](float value) { return (value - mean) * (value - mean); });
    scale = NormScale(squares, size, norm.norm.epsilon);
  }
  const ptrdiff_t first_weight = norm.spans_row ? start % in.width : 0;
  for (int index = ThreadIndex(); index < size; index += ThreadCount()) {
    float value = (values[index] - mean) * scale;
    if (norm.norm.weight != nullptr) value *= __ldg(norm.norm.weight + first_weight + index);
    if (norm.bias != nullptr) value += __ldg(norm.bias + first_weight + index);
    if (norm.gates.data != nullptr) {
      const float gate = RowOf(norm.gates, 0)[start + index];
      value *= (norm.function == GateFunction::kSilu ? gate : 1) * Sigmoid(gate);
    }
    RowOf(out, 0).Store(start + index, value);
  }
}

__global__ void MapValuesKernel(Rows rows, ValueMap map) {
  if (ChannelOfThread() >= rows.width) return;
  const Values row = RowOf(rows, blockIdx.x);
  float value = row[ChannelOfThread()];
  if (map.kind == ValueMap::Kind::kSilu) {
    value *= Sigmoid(value);
  } else if (map.kind == ValueMap::Kind::kTimes) {
    value *= __ldg(map.factor);
  } else {
    value = map.cap * tanhf(value / map.cap);
  }
  row.Store(ChannelOfThread(), value);
}

__global__ void GatherChannelsKernel(Runs from, RunCounts counts, ChannelSources channels,
                                     Runs to) {
  if (ChannelOfThread() >= counts.width) return;
  const int outer = static_cast<int>(blockIdx.x) / counts.inner;
  const int inner = static_cast<int>(blockIdx.x) % counts.inner;
  const Values source = Values{from.data, from.type} + (outer * from.outer + inner * from.inner);
  const Values target = Values{to.data, to.type} + (outer * to.outer + inner * to.inner);
  target.Store(ChannelOfThread(), channels.ValueOf(source, ChannelOfThread()));
}

// A block takes one stream of a row.
__global__ void AddNgramValuesKernel(NgramGate gate, Rows streams, Rows added) {
  const int width = gate.values.width;
  const ptrdiff_t start = ptrdiff_t{blockIdx.x} * width;
  const ptrdiff_t first_weight = start % streams.width;
  float* stream = streams.floats() + start;
  const Values key = RowOf(gate.keys, 0) + start;
  NgramSums own;
  for (int index = ThreadIndex(); index < width; index += ThreadCount()) {
    own.stream_squares += stream[index] * stream[index];
    own.key_squares += key[index] * key[index];
    own.product += stream[index] * __ldg(gate.stream_weights + first_weight + index) *
                   (key[index] * __ldg(gate.key_weights + first_weight + index));
  }
  const NgramSums sums{BlockReduce(own.stream_squares, Sum()), BlockReduce(own.key_squares, Sum()),
                       BlockReduce(own.product, Sum())};
  const float share = sums.Share(width, gate.epsilon);
  const Values values = RowOf(gate.values, start / streams.width);
  for (int index = ThreadIndex(); index < width; index += ThreadCount()) {
    const float gain = share * values[index];
    stream[index] += gain;
    if (added.data != nullptr) added.floats()[start + index] = gain;
  }
}

__global__ void ReadGatedStreamsKernel(GatedStreams streams, Rows returns, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  if (streams.injections.data != nullptr && blockIdx.y == 0) {
    for (int index = ThreadIndex(); index < returns.width; index += ThreadCount()) {
      returns.row(row)[index] =
          GatedReturn(streams.injections.row(row), streams.injections.width, index);
    }
  }
  if (ChannelOfThread() >= out.width) return;
  float sum = 0;
  for (int channel = ChannelOfThread(); channel < streams.normed.width; channel += out.width) {
    sum += RowOf(streams.normed, row)[channel] * Sigmoid(RowOf(streams.gates, row)[channel]);
  }
  const float share = static_cast<float>(out.width) / static_cast<float>(streams.normed.width);
  RowOf(out, row).Store(ChannelOfThread(), sum * share);
}

}  // namespace

void NormAndGate(cudaStream_t stream, Rows in, const HeadNorm& norm, Rows out) {
  Launch(NormAndGateKernel, BlockPerRun(in.reshaped(norm.head_size).count, norm.head_size), stream,
         in, norm, out);
}

void MapValues(cudaStream_t stream, Rows rows, ValueMap map) {
  Launch(MapValuesKernel, ThreadPerValue(rows.count, rows.width), stream, rows, map);
}

void GatherChannels(cudaStream_t stream, Runs from, RunCounts counts, ChannelSources channels,
                    Runs to) {
  Launch(GatherChannelsKernel, ThreadPerValue(counts.outer * counts.inner, counts.width), stream,
         from, counts, channels, to);
}

void AddNgramValues(cudaStream_t stream, const NgramGate& gate, Rows streams, Rows added) {
  const int width = gate.values.width;
  Launch(AddNgramValuesKernel, BlockPerRun(streams.reshaped(width).count, width), stream, gate,
         streams, added);
}

void ReadGatedStreams(cudaStream_t stream, const GatedStreams& streams, Rows returns, Rows out) {
  Launch(ReadGatedStreamsKernel, ThreadPerValue(out.count, out.width), stream, streams, returns,
         out);
}

}  // namespace conclave::kernels::cuda
