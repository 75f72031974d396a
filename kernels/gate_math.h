// The scalar arithmetic of gates and of the delta rule, which every device shares.
#pragma once

#include <cmath>

#include "kernels/host_device.h"

namespace conclave::kernels {

CONCLAVE_HOST_DEVICE inline float Sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

CONCLAVE_HOST_DEVICE inline float Softplus(float logit) {
  return fmaxf(logit, 0) + log1pf(expf(-fabsf(logit)));
}

CONCLAVE_HOST_DEVICE inline float NormScale(float sum_of_squares, int width, float epsilon) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(width) + epsilon);
}

// The sums over a stream and its key that an NgramGate needs. The product has the weights.
struct NgramSums {
  float stream_squares = 0;
  float key_squares = 0;
  float product = 0;

  CONCLAVE_HOST_DEVICE float Share(int width, float epsilon) const {
    const float score = product * NormScale(stream_squares, width, epsilon) *
                        NormScale(key_squares, width, epsilon) / sqrtf(static_cast<float>(width));
    return Sigmoid(score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6F)), score));
  }
};

// Value `index` of a row that GateOperations::ReadGatedStreams returns.
CONCLAVE_HOST_DEVICE inline float GatedReturn(const float* injections, int streams, int index) {
  if (index < streams) return 2 * Sigmoid(injections[index]);
  return (index - streams) % (streams + 1) == 0 ? 1 : 0;
}

// What a query or a key is multiplied by.
CONCLAVE_HOST_DEVICE inline float UnitScale(float sum_of_squares) {
  return 1 / sqrtf(sum_of_squares + 1e-6F);
}

}  // namespace conclave::kernels
