// The experts' multiplies on Hopper's FP8 tensor cores. Kernels of ours round the activations and
// describe each expert's problem, so the host never learns the counts; CUTLASS multiplies.
#pragma once

#include <cuda_runtime_api.h>

#include <absl/status/statusor.h>

#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

// For a grouped job whose matrices are all IsBlockFloat8, and whose rows have aligned runs.
// `staging` takes the operands and `products` those of a gated job; a larger job goes through them
// in slices of slots. False, with nothing queued, if they are too small for that.
absl::StatusOr<bool> MultiplyFloat8Experts(cudaStream_t stream, int multiprocessors,
                                           Scratch staging, Scratch products,
                                           const MultiplyJob& job);

}  // namespace conclave::kernels::cuda
