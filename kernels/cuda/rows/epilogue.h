// Row operations that the last block of a dense multiply runs, which spares them their launches.
#pragma once

#include <cstddef>

namespace conclave::kernels::cuda {

// RunEpilogue may use this much from the start of the block's shared memory.
inline constexpr size_t kEpilogueSharedBytes = 4 << 10;

struct Epilogue {
  // Counts the blocks that have finished. It is zero before a launch, and again after it.
  unsigned* ticket = nullptr;

  constexpr bool is_set() const { return ticket != nullptr; }
};

// Called by a whole block of 1 to 16 warps, once every output of the multiply is visible to it. It
// must not read those with __ldg, and has 128 registers a thread.
__device__ inline __attribute__((noinline)) void RunEpilogue(const Epilogue& /*epilogue*/) {}

}  // namespace conclave::kernels::cuda
