// LatentOperations on a GPU.
#pragma once

#include <memory>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

// An operation beyond the limits in latent_kernels.h fails the stream, which must outlive the
// result.
std::unique_ptr<LatentOperations> MakeLatentOperations(Stream& stream, Scratch scratch,
                                                       int multiprocessors);

}  // namespace conclave::kernels::cuda
