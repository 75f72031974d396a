// The models whose shapes and encodings the kernels are measured on.
#pragma once

#include "base/matrix_format.h"

namespace conclave::kernels {

struct Model {
  int hidden;
  int experts;
  int expert_width;
  int heads;
  int kv_heads;
  int head_size;
  int vocabulary;
};

// Granite 3.1 1B-A400M and Qwen3-30B-A3B.
inline constexpr Model kGranite{1024, 32, 512, 16, 8, 64, 49155};
inline constexpr Model kQwen3{2048, 128, 768, 32, 4, 128, 151936};
inline constexpr int kExpertsPerRow = 8;

// How weights of any shape are stored.
struct Storage {
  Encoding encoding;
  Grouping group = {};

  constexpr MatrixFormat Of(int rows, int columns) const {
    return {encoding, rows, columns, group};
  }
};

inline constexpr Storage kBfloat16Weights{Encoding::kBfloat16};
inline constexpr Storage kFp8Weights{Encoding::kFloat8, {128, 128, ScaleType::kFloat32}};
inline constexpr Storage kInt8Weights{Encoding::kInt8, {1, 128, ScaleType::kFloat16, true}};
inline constexpr Storage kInt4Weights{Encoding::kInt4, {1, 128, ScaleType::kFloat16, true}};
inline constexpr Storage kPermutedInt4Weights{Encoding::kInt4,
                                              {1, 128, ScaleType::kFloat16, true, true}};
inline constexpr Storage kMxfp4Weights{Encoding::kTable4, {1, 32, ScaleType::kExponent}};
inline constexpr Storage kNvfp4Weights{Encoding::kTable4, {1, 16, ScaleType::kFloat8}};

}  // namespace conclave::kernels
