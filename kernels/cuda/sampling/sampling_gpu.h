// SamplingOperations on a GPU.
#pragma once

#include <memory>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels::cuda {

// `stream` must outlive the result.
std::unique_ptr<SamplingOperations> MakeSamplingOperations(Stream& stream, Scratch scratch);

}  // namespace conclave::kernels::cuda
