// The arithmetic of a HyperConnection that follows its projection, which every device shares.
#pragma once

#include <cmath>

#include "kernels/gate_math.h"
#include "kernels/host_device.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels {

// The values that ReadStreams gives a row for WriteStreams.
constexpr int ReturnsWidth(int streams) { return streams + streams * streams; }

struct HyperConnectionRow {
  HyperConnection connection;
  const float* projected = nullptr;  // the row's u

  CONCLAVE_HOST_DEVICE float Pre(int stream) const {
    return Sigmoid(Logit(0, stream)) + connection.epsilon;
  }

  // What the stream of row number `row` is read with. Call it once for each.
  CONCLAVE_HOST_DEVICE float TakeWeight(int row, int stream) const {
    if (connection.lagging == nullptr) return Pre(stream);
    float& kept = connection.lagging[ptrdiff_t{row} * connection.streams + stream];
    const float earlier = kept;
    kept = Pre(stream);
    return earlier;
  }

  CONCLAVE_HOST_DEVICE float Post(int stream) const {
    return 2 * Sigmoid(Logit(1, connection.streams + stream));
  }

  CONCLAVE_HOST_DEVICE float MixLogit(int from, int to) const {
    return Logit(2, connection.streams * (2 + from) + to);
  }

  // Writes post and then mix.
  void FillReturns(float* returns) const {
    const int n = connection.streams;
    float* mix = returns + n;
    for (int stream = 0; stream < n; ++stream) {
      returns[stream] = Post(stream);
      FillSoftmax(stream, mix + n * stream);
    }
    for (int turn = 0; turn < connection.iterations; ++turn) {
      for (int row = 0; turn > 0 && row < n; ++row) DivideBySum(mix + n * row, 1);
      for (int column = 0; column < n; ++column) DivideBySum(mix + column, n);
    }
  }

 private:
  CONCLAVE_HOST_DEVICE float Logit(int scale, int index) const {
    return connection.scales[scale] * projected[index] + connection.bases[index];
  }

  void FillSoftmax(int from, float* row) const {
    const int n = connection.streams;
    float largest = -INFINITY;
    for (int index = 0; index < n; ++index) largest = fmaxf(largest, MixLogit(from, index));
    float total = 0;
    for (int index = 0; index < n; ++index) {
      row[index] = expf(MixLogit(from, index) - largest);
      total += row[index];
    }
    for (int index = 0; index < n; ++index) row[index] = row[index] / total + connection.epsilon;
  }

  void DivideBySum(float* line, int stride) const {
    const int end = connection.streams * stride;
    float total = 0;
    for (int index = 0; index < end; index += stride) total += line[index];
    for (int index = 0; index < end; index += stride) line[index] /= total + connection.epsilon;
  }
};

}  // namespace conclave::kernels
