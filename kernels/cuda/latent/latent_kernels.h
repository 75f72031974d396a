// The launches behind LatentOperations, whose header has their contracts.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/runtime/scratch.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

// With these, a block's shared memory fits every card.
inline constexpr int kMaxLatentWidth = 640;
inline constexpr int kMaxLatentValueWidth = 576;
inline constexpr int kMaxSelectedEntries = 2048;
inline constexpr int kMaxSearchHeads = 128;
inline constexpr int kMaxSearchKeyWidth = 192;

void StoreLatents(cudaStream_t stream, Rows rows, SequenceBatch batch, const LatentCache& cache);
void EncodeLatents(cudaStream_t stream, Rows rows, LatentRowFormat format, std::byte* out);
void RotateAndStoreLatents(cudaStream_t stream, const LatentInputs& inputs, SequenceBatch batch,
                           const LatentCache& cache);
void Compress(cudaStream_t stream, Rows values, Rows gates, SequenceBatch batch,
              const Compressor& compressor);

// These two run on tensor cores, so they take no float32 cache. Queries and the softmax's weights
// are rounded to the cache's encoding, or beside FP8 to bfloat16, and sums are float32.
void AttendToLatents(cudaStream_t stream, const AttentionMemory& memory, Rows queries,
                     SequenceBatch batch, const LatentAttention& attention, int row_limit,
                     Rows out);
void SelectEntries(cudaStream_t stream, Scratch scratch, int multiprocessors,
                   const EntrySearch& search, SequenceBatch batch, int32_t* out);

void ReadStreams(cudaStream_t stream, Scratch scratch, Rows streams,
                 const HyperConnection& connection, Rows returns, Rows out);
void SumStreams(cudaStream_t stream, Rows streams, const float* weights, Rows out);
void WriteStreams(cudaStream_t stream, Rows in, Rows returns, Rows streams);

}  // namespace conclave::kernels::cuda
