// What the stand-ins for FlashInfer's decode kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "tests/cuda_host/products.h"

namespace conclave::kernels::cuda_host {

// For an exponential to base 2.
inline float ScoreScale(float scale, Fault fault) {
  return std::numbers::log2e_v<float> * scale * (fault == Fault::kWrongScales ? 2 : 1);
}

// From rows of bfloat16.
inline void AppendRow(const void* data, size_t row, size_t width, std::vector<float>& values) {
  for (size_t channel = 0; channel < width; ++channel) {
    values.push_back(LoadOutput(data, row * width + channel, /*is_float32=*/false));
  }
}

inline void AppendCodes(const uint8_t* codes, size_t count, float scale,
                        std::vector<float>& values) {
  for (size_t index = 0; index < count; ++index) values.push_back(WidenE4M3(codes[index]) * scale);
}

// Writes the first `out_width` channels of the rows, averaged under the weights 2^score. Returns
// the logarithm of the weights' sum.
inline float WriteAverage(const std::vector<float>& scores, const std::vector<float>& rows,
                          size_t width, void* out, size_t out_row, size_t out_width) {
  const float largest = scores.empty() ? 0 : std::ranges::max(scores);
  float total = 0;
  std::vector<float> sums(out_width);
  for (size_t row = 0; row < scores.size(); ++row) {
    const float weight = std::exp2(scores[row] - largest);
    total += weight;
    for (size_t channel = 0; channel < out_width; ++channel) {
      sums[channel] += weight * rows[row * width + channel];
    }
  }
  for (size_t channel = 0; channel < out_width; ++channel) {
    StoreOutput(out, out_row * out_width + channel, false, total != 0 ? sums[channel] / total : 0);
  }
  return largest + std::log2(total);
}

}  // namespace conclave::kernels::cuda_host
