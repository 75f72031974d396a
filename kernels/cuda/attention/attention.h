// Paged GQA on tensor cores. The operations' contracts are in device.h.
#pragma once

#include <cuda_runtime_api.h>

#include <absl/status/status.h>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// Stores nothing in a cache that Attend refuses. A value that is not finite once rounded makes NaN
// of the whole head in the rows that see it.
void StoreKeysAndValues(cudaStream_t stream, Rows keys, Rows values, SequenceBatch batch,
                        const PagedCache& cache);

// Rounds the queries and the softmax's weights to the cache's encoding, and accumulates in float32.
// With an FP8 cache, both they and the scaled keys and values are rounded to bfloat16.
// Refuses a float32 cache, and a head size that is odd or above 256.
absl::Status Attend(cudaStream_t stream, Scratch scratch, Rows queries, SequenceBatch batch,
                    const PagedCache& cache, AttentionParams params, Rows out);

}  // namespace conclave::kernels::cuda
