// Causal attention of one sequence, by FlashInfer's FlashAttention-3 kernel, on sm_90 alone. The
// host harness stands in for it. Its source is slow to compile, so this header includes little.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace conclave::kernels::cuda {

// Heads in bfloat16. The address is a multiple of 16 bytes, and so are the strides, which count
// values.
struct StridedHeads {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
};

// The queries are those of the last `rows` positions of the context.
struct DensePrefill {
  StridedHeads queries;
  StridedHeads keys;
  StridedHeads values;
  StridedHeads out;
  int rows = 0;
  int context = 0;
  int heads = 0;
  int kv_heads = 0;
  int key_size = 0;
  int value_size = 0;
  float score_scale = 1;
};

// A block takes so many rows of one head.
inline constexpr int kFlashInferTileRows = 128;

// GQA's usual heads, and those of MLA once it is expanded.
constexpr bool FlashInferHasPrefill(int key_size, int value_size) {
  return (key_size == 128 || key_size == 192) && value_size == 128;
}

// Returns null, or else why nothing was queued.
const char* PrefillWithFlashInfer(cudaStream_t stream, const DensePrefill& prefill);

}  // namespace conclave::kernels::cuda
