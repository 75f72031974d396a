// What a kernel that was compiled for the host calls to act as a GPU thread.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

#include "kernels/cuda/runtime/launch_shape.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local uint3 threadIdx, blockIdx;
[[gnu::tls_model("initial-exec")]] extern constinit thread_local dim3 blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace conclave::kernels::cuda_host {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

// Threads that meet must come from the same line of source.
using Site = std::source_location;

// Queues a grid in which every thread calls `thread`.
void LaunchGrid(cuda::LaunchShape shape, cudaStream_t stream, std::function<void()> thread);

// Fails if any word of a kernel's argument points into pageable host memory.
void CheckArgument(const void* argument, size_t bytes);

std::byte* BlockSharedMemory();
void SynchronizeBlock(Site site);
void SynchronizeWarp(uint32_t mask, Site site);

enum class Shuffle { kIndex, kUp, kDown, kXor };
uint64_t ShuffleBits(Shuffle kind, uint32_t mask, uint64_t bits, int operand, int width, Site site);
uint32_t Ballot(uint32_t mask, bool predicate, Site site);

// The instructions of kernels/cuda/runtime/ptx.h.
enum class MmaInput { kBfloat16, kFloat16 };
void Mma(MmaInput input, float* accumulator, const uint32_t* a, const uint32_t* b, Site site);
void LoadMatrices(bool transposed, uint32_t* out, const void* shared_row, Site site);
void StartCopy(void* shared, const uint4& data);
void CommitCopies();
void WaitForCopies(int pending_groups);

// Fails unless `address` is in global memory: the device's, or pinned.
void CheckGlobal(const void* address);

}  // namespace conclave::kernels::cuda_host
