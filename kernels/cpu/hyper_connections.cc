// Reads and writes the residual streams.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"
#include "kernels/hyper_connection_row.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/hyper_connections.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

float DotRows(const float* a, const float* b, int count) { return Dot(a, b, count); }

void WeighStreams(Rows streams, const float* weights, float* out) {
  for (int index = 0; index < streams.width; index += kLanes) {
    const int left = streams.width - index;
    Vector sum = Splat(0);
    for (int stream = 0; stream < streams.count; ++stream) {
      sum = hn::MulAdd(Splat(weights[stream]), LoadUpTo(streams.row(stream) + index, left), sum);
    }
    StoreUpTo(sum, out + index, left);
  }
}

void MixStreams(const float* in, const float* returns, Rows streams) {
  const int n = streams.count;
  const float* mix = returns + n;
  for (int index = 0; index < streams.width; index += kLanes) {
    const int left = streams.width - index;
    const Vector added = LoadUpTo(in + index, left);
    Vector before[kMaxStreams];
    for (int from = 0; from < n; ++from) before[from] = LoadUpTo(streams.row(from) + index, left);
    for (int to = 0; to < n; ++to) {
      Vector sum = hn::Mul(Splat(returns[to]), added);
      for (int from = 0; from < n; ++from) {
        sum = hn::MulAdd(Splat(mix[from * n + to]), before[from], sum);
      }
      StoreUpTo(sum, streams.row(to) + index, left);
    }
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {
namespace {

HWY_EXPORT(DotRows);
HWY_EXPORT(WeighStreams);
HWY_EXPORT(MixStreams);

// Few enough rows to stay in the second-level cache while the projection passes over them.
constexpr int kBlockRows = 4;

// Threads take an output each, so that a single row is shared too.
void ProjectStreams(ThreadPool& pool, Rows streams, const float* projection, Rows out) {
  const int tasks = DivideRoundingUp(streams.count, kBlockRows) * out.width;
  pool.ForEach(tasks, int64_t{kBlockRows} * streams.width, [&](int task) {
    const int output = task % out.width;
    const int first = task / out.width * kBlockRows;
    for (int row = first; row < std::min(first + kBlockRows, streams.count); ++row) {
      out.row(row)[output] = HWY_DYNAMIC_DISPATCH(DotRows)(
          projection + ptrdiff_t{output} * streams.width, streams.row(row), streams.width);
    }
  });
}

}  // namespace

void CpuDevice::ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                            Rows out) {
  const int n = connection.streams;
  const int outputs = n + (returns.data != nullptr ? ReturnsWidth(n) : 0);
  thread_local std::vector<float> scratch;
  const std::span<float> products = Room(scratch, static_cast<size_t>(streams.count) * outputs);
  const Rows projected{products.data(), streams.count, outputs};
  ProjectStreams(pool_, streams, connection.projection, projected);
  pool_.ForEach(streams.count, int64_t{2} * streams.width, [&](int row) {
    float* values = streams.row(row);
    const float squares = HWY_DYNAMIC_DISPATCH(DotRows)(values, values, streams.width);
    const float root =
        std::sqrt(squares / static_cast<float>(streams.width) + connection.norm_epsilon);
    for (float& product : std::span(projected.row(row), outputs)) product /= root;

    const HyperConnectionRow weights{connection, projected.row(row)};
    float pre[kMaxStreams];
    for (int stream = 0; stream < n; ++stream) pre[stream] = weights.TakeWeight(row, stream);
    HWY_DYNAMIC_DISPATCH(WeighStreams)({values, n, out.width}, pre, out.row(row));
    if (returns.data != nullptr) weights.FillReturns(returns.row(row));
  });
}

void CpuDevice::SumStreams(Rows streams, const float* weights, Rows out) {
  const int n = streams.width / out.width;
  float even[kMaxStreams];
  std::fill_n(even, n, 1 / static_cast<float>(n));
  pool_.ForEach(streams.count, streams.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(WeighStreams)({streams.row(row), n, out.width},
                                       weights != nullptr ? weights + ptrdiff_t{row} * n : even,
                                       out.row(row));
  });
}

void CpuDevice::WriteStreams(Rows in, Rows returns, Rows streams) {
  pool_.ForEach(streams.count, int64_t{4} * streams.width, [&](int row) {
    const Rows own{streams.row(row), streams.width / in.width, in.width};
    HWY_DYNAMIC_DISPATCH(MixStreams)(in.row(row), returns.row(row), own);
  });
}

}  // namespace conclave::kernels::cpu
#endif
