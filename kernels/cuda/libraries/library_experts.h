// The experts' multiplies by CUTLASS, on Hopper. Kernels of ours stage the operands and describe
// each expert's problem, so the host never learns the counts.
//
// FP8 and bfloat16 weights are read where they lie. 4-bit weights are widened first: MXFP4 to FP8,
// which holds it, and the others to bfloat16. CUTLASS's kernel for mixed types will not do: a
// group must span a whole tile of inputs, and it needs the scales again in a layout of its own.
#pragma once

#include <cuda_runtime_api.h>

#include <absl/status/statusor.h>

#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

struct ExpertStaging {
  Scratch rows;      // the activations, and what describes the problems
  Scratch products;  // of a gated job
  Scratch weights;   // if they are widened
};

// For a grouped job whose held experts have a format other than kOther, and whose rows have aligned
// runs. A larger job goes through the staging in rounds. False, with nothing queued, if that is too
// small even for one.
absl::StatusOr<bool> MultiplyExperts(cudaStream_t stream, int multiprocessors,
                                     const ExpertStaging& staging, const MultiplyJob& job);

}  // namespace conclave::kernels::cuda
