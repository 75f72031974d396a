// A connection's projection is float32, and too large for one block to read in a short time. So its
// columns are cut into segments, whose sums wait in the scratch and are then added in order.
#include <algorithm>
#include <cmath>

#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/rows/norm_arithmetic.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/hyper_connection_row.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kLaneColumns = 16;
constexpr int kSegmentColumns = kLaneColumns * kLanes;
// So many rows share each load of the projection.
constexpr int kTileRows = 4;
constexpr int kThreads = 128;

// For each row and segment: the projection's outputs, and then the sum of squares.
struct SegmentSums {
  float* data;
  int segments;
  int outputs;

  constexpr int row_width() const { return segments * (outputs + 1); }
  constexpr float& At(int row, int segment, int output) const {
    return data[ptrdiff_t{row} * row_width() + segment * (outputs + 1) + output];
  }
};

// This lane's columns of the block's segment.
__device__ void LoadSegment(const float* row, int width, float (&values)[kLaneColumns]) {
#pragma unroll
  for (int turn = 0; turn < kLaneColumns; ++turn) {
    const int column = static_cast<int>(blockIdx.y) * kSegmentColumns + turn * kLanes + LaneIndex();
    values[turn] = column < width ? __ldg(row + column) : 0;
  }
}

__device__ float WarpDot(const float (&a)[kLaneColumns], const float (&b)[kLaneColumns]) {
  float sum = 0;
#pragma unroll
  for (int turn = 0; turn < kLaneColumns; ++turn) sum = fmaf(a[turn], b[turn], sum);
  return WarpReduce(sum, Sum());
}

// A block takes a tile of rows and a segment, and its warps take the outputs in turn.
__global__ void __launch_bounds__(kThreads)
    ProjectStreamsKernel(Rows streams, const float* projection, SegmentSums sums) {
  const int first_row = static_cast<int>(blockIdx.x) * kTileRows;
  const int rows = min(streams.count - first_row, kTileRows);
  float values[kTileRows][kLaneColumns];
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) {
    LoadSegment(streams.row(first_row + row), row < rows ? streams.width : 0, values[row]);
  }
  for (int output = WarpIndex(); output <= sums.outputs; output += WarpCount()) {
    const bool squares = output == sums.outputs;
    float weights[kLaneColumns];
    LoadSegment(projection + ptrdiff_t{output} * streams.width, squares ? 0 : streams.width,
                weights);
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      if (row >= rows) break;
      const float sum = squares ? WarpDot(values[row], values[row]) : WarpDot(values[row], weights);
      if (LaneIndex() == 0) sums.At(first_row + row, static_cast<int>(blockIdx.y), output) = sum;
    }
  }
}

// HyperConnectionRow::FillReturns for a warp, which every sublayer waits for. The mix is padded
// with zeros to 8 by 8, and a lane has one column of two rows.
__device__ void FillReturnsTogether(const HyperConnectionRow& row, float* returns) {
  static_assert(kMaxStreams * kMaxStreams == 2 * kLanes);
  const int n = row.connection.streams;
  const float epsilon = row.connection.epsilon;
  const int column = LaneIndex() % kMaxStreams;
  const auto line = [](int half) { return half * kMaxStreams / 2 + LaneIndex() / kMaxStreams; };
  const auto exists = [&](int half) { return line(half) < n && column < n; };
  const auto divide = [&](int half, float& value, float total) {
    if (exists(half)) value /= total + epsilon;
  };
  float mix[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float logit = exists(half) ? row.MixLogit(line(half), column) : -kInfinity;
    const float weight = expf(logit - WarpReduce<kMaxStreams>(logit, Largest()));
    const float total = WarpReduce<kMaxStreams>(weight, Sum());
    mix[half] = exists(half) ? weight / total + epsilon : 0;
  }
  for (int turn = 0; turn < row.connection.iterations; ++turn) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (turn == 0 || half * kMaxStreams / 2 >= n) break;
      divide(half, mix[half], WarpReduce<kMaxStreams>(mix[half], Sum()));
    }
    float total = mix[0] + mix[1];
    total += __shfl_xor_sync(kAllLanes, total, kMaxStreams);
    total += __shfl_xor_sync(kAllLanes, total, 2 * kMaxStreams);
    divide(0, mix[0], total);
    divide(1, mix[1], total);
  }
  if (LaneIndex() < n) returns[LaneIndex()] = row.Post(LaneIndex());
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (exists(half)) returns[n + n * line(half) + column] = mix[half];
  }
}

// Called by the whole block.
__device__ void WeighStreams(Rows streams, const float* weights, int row, Rows out) {
  const int n = streams.width / out.width;
  for (int channel = ThreadIndex(); channel < out.width; channel += ThreadCount()) {
    const float* values = streams.row(row) + channel;
    float sum = 0;
#pragma unroll 4
    for (int index = 0; index < n; ++index) {
      sum = fmaf(weights[index], __ldg(values + ptrdiff_t{index} * out.width), sum);
    }
    out.row(row)[channel] = sum;
  }
}

// A block takes a row. Its shared memory has the sums, then u, then pre.
__global__ void ReadStreamsKernel(Rows streams, HyperConnection connection, SegmentSums sums,
                                  Rows returns, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  auto* totals = SharedMemory<float>();
  float* projected = totals + sums.outputs + 1;
  float* pre = projected + sums.outputs;
  for (int output = ThreadIndex(); output <= sums.outputs; output += ThreadCount()) {
    float total = 0;
#pragma unroll 16
    for (int segment = 0; segment < sums.segments; ++segment)
      total += sums.At(row, segment, output);
    totals[output] = total;
  }
  __syncthreads();
  const HyperConnectionRow arithmetic{connection, projected};
  for (int output = ThreadIndex(); output < sums.outputs; output += ThreadCount()) {
    projected[output] =
        totals[output] * NormScale(totals[sums.outputs], streams.width, connection.norm_epsilon);
    if (output < connection.streams) pre[output] = arithmetic.TakeWeight(row, output);
  }
  __syncthreads();
  if (WarpIndex() == 0 && returns.data != nullptr)
    FillReturnsTogether(arithmetic, returns.row(row));

  WeighStreams(streams, pre, row, out);
}

// A block takes a row.
__global__ void SumStreamsKernel(Rows streams, const float* weights, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  const int n = streams.width / out.width;
  auto* own = SharedMemory<float>();
  if (ThreadIndex() < n) {
    own[ThreadIndex()] = weights != nullptr ? weights[ptrdiff_t{row} * n + ThreadIndex()]
                                            : 1 / static_cast<float>(n);
  }
  __syncthreads();
  WeighStreams(streams, own, row, out);
}

// A thread takes one channel of all of a row's streams.
__global__ void WriteStreamsKernel(Rows in, Rows returns, int n, Rows streams) {
  const int row = static_cast<int>(blockIdx.x);
  const int channel = static_cast<int>(blockIdx.y) * ThreadCount() + ThreadIndex();
  if (channel >= in.width) return;
  const Rows own{streams.row(row) + channel, n, in.width};
  const float* post = returns.row(row);
  const float* mix = post + n;
  const float value = in.row(row)[channel];
  float before[kMaxStreams];
#pragma unroll
  for (int from = 0; from < kMaxStreams; ++from) before[from] = from < n ? *own.row(from) : 0;
  for (int to = 0; to < n; ++to) {
    float sum = __ldg(post + to) * value;
#pragma unroll
    for (int from = 0; from < kMaxStreams; ++from) {
      if (from < n) sum = fmaf(__ldg(mix + (from * n + to)), before[from], sum);
    }
    *own.row(to) = sum;
  }
}

}  // namespace

void ReadStreams(cudaStream_t stream, Scratch scratch, Rows streams,
                 const HyperConnection& connection, Rows returns, Rows out) {
  const bool has_returns = returns.data != nullptr;
  const SegmentSums sums{reinterpret_cast<float*>(scratch.data),
                         DivideRoundingUp(streams.width, kSegmentColumns),
                         connection.streams + (has_returns ? ReturnsWidth(connection.streams) : 0)};
  const size_t shared_bytes = sizeof(float) * (2 * sums.outputs + 1 + connection.streams);
  const int rows_at_once = static_cast<int>(scratch.bytes / sizeof(float) / sums.row_width());
  for (int first = 0; first < streams.count; first += rows_at_once) {
    const int rows = std::min(rows_at_once, streams.count - first);
    HyperConnection slice = connection;
    if (slice.lagging != nullptr) slice.lagging += ptrdiff_t{first} * slice.streams;
    Launch(ProjectStreamsKernel,
           {dim3(DivideRoundingUp(rows, kTileRows), sums.segments), dim3(kThreads)}, stream,
           streams.slice(first, rows), connection.projection, sums);
    Launch(ReadStreamsKernel, {dim3(rows), dim3(ThreadsFor(out.width / 4, 512)), shared_bytes},
           stream, streams.slice(first, rows), slice, sums,
           has_returns ? returns.slice(first, rows) : Rows{}, out.slice(first, rows));
  }
}

void SumStreams(cudaStream_t stream, Rows streams, const float* weights, Rows out) {
  Launch(SumStreamsKernel,
         {dim3(out.count), dim3(ThreadsFor(out.width / 4, 512)), sizeof(float) * kMaxStreams},
         stream, streams, weights, out);
}

void WriteStreams(cudaStream_t stream, Rows in, Rows returns, Rows streams) {
  const int threads = ThreadsFor(in.width, 256);
  Launch(WriteStreamsKernel, {dim3(in.count, DivideRoundingUp(in.width, threads)), dim3(threads)},
         stream, in, returns, streams.width / in.width, streams);
}

}  // namespace conclave::kernels::cuda
