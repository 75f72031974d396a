// Checks a launch, and runs its blocks in a shuffled order.

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>
#include <string_view>
#include <thread>

#include <sanitizer/asan_interface.h>

#include "tests/cuda_host/block.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/stream.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

size_t Volume(dim3 size) { return size_t{size.x} * size.y * size.z; }

void CheckLimits(const cuda::LaunchShape& shape) {
  const auto& [grid, block, shared_bytes] = shape;
  if (Volume(block) == 0 || Volume(block) > kMaxThreadsPerBlock || block.z > 64) {
    Violation("a block has 1 to 1024 threads, at most 64 in z: found ({}, {}, {})", block.x,
              block.y, block.z);
  }
  if (grid.x > INT32_MAX || grid.y > UINT16_MAX || grid.z > UINT16_MAX) {
    Violation("a grid has under 2^31 blocks in x and 2^16 in y and z: found ({}, {}, {})", grid.x,
              grid.y, grid.z);
  }
  if (shared_bytes > kMaxSharedBytes) {
    Violation("a block has at most {} bytes of shared memory on sm_80: found {}", kMaxSharedBytes,
              shared_bytes);
  }
}

void RunGrid(const cuda::LaunchShape& shape, const std::function<void()>& thread) {
  // Each stream has its own OS thread, so its orders depend only on the seed and its launches.
  thread_local Block block;
  thread_local std::minstd_rand random(Setting("CONCLAVE_CUDA_HOST_SEED", 1));
  std::this_thread::sleep_for(
      std::chrono::milliseconds(Setting("CONCLAVE_CUDA_HOST_KERNEL_MS", 0)));
  std::vector<unsigned> order(Volume(shape.grid));
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  gridDim = shape.grid;
  blockDim = shape.block;
  for (const unsigned i : order) {
    blockIdx = {i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y};
    block.Run(thread, shape.shared_bytes, random);
  }
}

// Whether AddressSanitizer knows `word` as the address of a host variable or allocation.
bool PointsToPageableMemory(uintptr_t word) {
  // Most words are small numbers or pairs of them, and the look-up is slow.
  if (word >> 38 == 0 || word >> 48 != 0) return false;
  auto* const address = reinterpret_cast<std::byte*>(word);
  if (IsGlobalMemory(address) || IsRegistered(address)) return false;
  void* begin = nullptr;
  size_t bytes = 0;
  char name[1];
  const std::string_view kind = __asan_locate_address(address, name, sizeof(name), &begin, &bytes);
  if (kind == "stack") return true;
  return (kind == "heap" || kind == "global") && word - reinterpret_cast<uintptr_t>(begin) < bytes;
}

}  // namespace

void LaunchGrid(cuda::LaunchShape shape, cudaStream_t stream, std::function<void()> thread) {
  CheckLimits(shape);
  EnqueueLaunch(stream, [shape, thread = std::move(thread)] { RunGrid(shape, thread); });
}

void CheckArgument(const void* argument, size_t bytes) {
  for (size_t offset = 0; offset + sizeof(uintptr_t) <= bytes; offset += sizeof(uintptr_t)) {
    uintptr_t word = 0;
    std::memcpy(&word, static_cast<const std::byte*>(argument) + offset, sizeof(word));
    if (PointsToPageableMemory(word)) {
      Violation("a kernel cannot access pageable host memory: an argument holds {:#x}", word);
    }
  }
}

void CheckGlobal(const void* address) {
  if (!IsGlobalMemory(address)) {
    Violation("__ldg and cp.async read only global memory: found {}", address);
  }
}

}  // namespace conclave::kernels::cuda_host
