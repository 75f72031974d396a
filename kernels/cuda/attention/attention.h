// Paged GQA on tensor cores. The operations' contracts are in device.h.
#pragma once

#include <cuda_runtime_api.h>

#include <absl/status/status.h>

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct RotateAndStoreJob {
  GqaInputs inputs;  // it may have no queries and no factors
  SequenceBatch batch;
  PagedCache cache;

  constexpr int heads_of_a_row() const {
    return cache.kv_heads + inputs.queries.width / cache.head_size;
  }
  // None if Attend refuses the head size.
  constexpr int heads() const {
    const bool has_any = inputs.keys.count > 0 && cache.head_size % 2 == 0;
    return has_any ? inputs.keys.count * heads_of_a_row() : 0;
  }
};

// Stores nothing in a cache that Attend refuses. A value that is not finite once rounded makes NaN
// of the whole head in the rows that see it.
void RotateAndStore(cudaStream_t stream, const RotateAndStoreJob& job);

// The sequences that Attend is to leave alone.
struct TakenByLibraries {
  bool narrow = false;  // those with up to kMaxNarrowQueries for each key head; padding is zeros
  int row_limit = kNoRowLimit;
};

// Rounds the queries and the softmax's weights to the cache's encoding, and accumulates in float32.
// With an FP8 cache, both they and the scaled keys and values are rounded to bfloat16.
// Refuses a float32 cache, and a head size that is odd or above 256.
absl::Status Attend(cudaStream_t stream, const AttentionMemory& memory, Rows queries,
                    SequenceBatch batch, const PagedCache& cache, AttentionParams params,
                    TakenByLibraries taken, Rows out);

}  // namespace conclave::kernels::cuda
