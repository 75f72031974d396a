// Copies what attention reads out of pages and packed weights, into plain rows of bfloat16 for a
// library. Beside the attention of a long chunk that costs little, and it serves every layout.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/latent_operations.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// Both caches are bfloat16 or FP8, and all widths multiples of 8. A row of the result is a
// position.

// Of the key heads from `first_head` on, for as many as the rows have room.
void GatherKeysAndValues(cudaStream_t stream, const PagedCache& cache, int table_offset,
                         int first_head, Rows keys, Rows values);
// Cuts each cached row in two.
void GatherLatents(cudaStream_t stream, const LatentCache& cache, int table_offset, Rows latents,
                   Rows tails);

// Stacks the matrices, or their transposes, as the rows of one packed bfloat16 weight at `to`. Its
// columns must be a multiple of 64.
Matrix StackHeads(cudaStream_t stream, const HeadMatrices& matrices, bool transposes,
                  std::byte* to);

}  // namespace conclave::kernels::cuda
