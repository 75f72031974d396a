#include "kernels/cuda/runtime/byte_copies.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kCopyThreads = 128;

// Copies the whole words from `first` on, and returns where they end.
template <typename Word>
__device__ size_t CopyWords(const ByteCopy& copy, size_t first) {
  const auto* from = reinterpret_cast<const Word*>(copy.from + first);
  auto* to = reinterpret_cast<Word*>(copy.to + first);
  const size_t words = (copy.bytes - first) / sizeof(Word);
  for (size_t word = threadIdx.x; word < words; word += kCopyThreads) to[word] = from[word];
  return first + words * sizeof(Word);
}

__global__ void __launch_bounds__(kCopyThreads) CopyBytesKernel(const ByteCopy* copies) {
  const ByteCopy copy = copies[blockIdx.x];
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(copy.from) | reinterpret_cast<uintptr_t>(copy.to);
  size_t done = 0;
  if (addresses % sizeof(uint4) == 0) done = CopyWords<uint4>(copy, done);
  if (addresses % sizeof(uint32_t) == 0) done = CopyWords<uint32_t>(copy, done);
  CopyWords<uint8_t>(copy, done);
}

}  // namespace

void CopyBytes(cudaStream_t stream, const ByteCopy* copies, int count) {
  Launch(CopyBytesKernel, {dim3(count), dim3(kCopyThreads)}, stream, copies);
}

}  // namespace conclave::kernels::cuda
