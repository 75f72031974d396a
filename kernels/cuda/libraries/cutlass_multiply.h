// Many multiplies in one launch, by CUTLASS, on sm_90 alone. The host harness stands in for it.
// Its source is slow to compile, so this header includes as little as it can.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

struct ProblemShape {
  int32_t rows;     // if it is 0, the problem's pointers are not followed
  int32_t outputs;  // a multiple of 8
  int32_t inputs;   // a multiple of 128
};

// Each problem is out = in * transpose(weights), all row-major and aligned to 16 bytes. It has an
// entry in each of these arrays in device memory.
struct GroupedProblems {
  int count = 0;
  bool is_float8 = false;  // whether `in` and `weights` are E4M3 with scales, or else bfloat16
  ProblemShape* shapes = nullptr;
  const std::byte** in = nullptr;
  const float** in_scales = nullptr;  // [rows, inputs / 128]
  const std::byte** weights = nullptr;
  const float** weight_scales = nullptr;  // [ceil(outputs / 128), inputs / 128]
  void** out = nullptr;
  int64_t* in_strides = nullptr;  // between the rows of `in`, and of `weights`
  int64_t* out_strides = nullptr;
  bool has_float32_out = false;  // or else bfloat16
};

// It takes five descriptors of 128 bytes for each multiprocessor, at most.
inline constexpr size_t kCutlassWorkspaceBytes = 256 << 10;

// Returns null, or else why nothing was queued.
const char* MultiplyWithCutlass(cudaStream_t stream, int multiprocessors, Scratch workspace,
                                const GroupedProblems& problems);

}  // namespace conclave::kernels::cuda
