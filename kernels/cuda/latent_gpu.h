// LatentOperations on a GPU.
#pragma once

#include <memory>

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/libraries/library_decode.h"
#include "kernels/cuda/library_prefill.h"
#include "kernels/cuda/multiplier.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

// An operation beyond the limits in latent_kernels.h fails the stream, which must outlive the
// result.
std::unique_ptr<LatentOperations> MakeLatentOperations(Stream& stream, Multiplier& multiplier,
                                                       LibraryPrefill& prefill,
                                                       LibraryDecode& decode,
                                                       const AttentionMemory& memory);

}  // namespace conclave::kernels::cuda
