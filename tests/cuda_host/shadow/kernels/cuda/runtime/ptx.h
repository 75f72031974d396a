// The host harness's version of kernels/cuda/runtime/ptx.h, which documents these functions.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "tests/cuda_host/execution.h"

namespace conclave::kernels::cuda {

template <typename T>
T* SharedMemory() {
  return reinterpret_cast<T*>(cuda_host::BlockSharedMemory());
}

inline void MmaBfloat16(float (&accumulator)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                        cuda_host::Site site = cuda_host::Site::current()) {
  cuda_host::Mma(cuda_host::MmaInput::kBfloat16, accumulator, a, b, site);
}

inline void MmaFloat16(float (&accumulator)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                       cuda_host::Site site = cuda_host::Site::current()) {
  cuda_host::Mma(cuda_host::MmaInput::kFloat16, accumulator, a, b, site);
}

inline void LoadMatrices(uint32_t (&out)[4], const void* shared_row,
                         cuda_host::Site site = cuda_host::Site::current()) {
  cuda_host::LoadMatrices(/*transposed=*/false, out, shared_row, site);
}

inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* shared_row,
                                   cuda_host::Site site = cuda_host::Site::current()) {
  cuda_host::LoadMatrices(/*transposed=*/true, out, shared_row, site);
}

inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  uint4 data{};
  if (valid) {
    cuda_host::CheckGlobal(global);
    // Read here, where the sanitizers check bounds and alignment.
    data = *static_cast<const uint4*>(global);
  }
  cuda_host::StartCopy(shared, data);
}

inline void CommitCopies() { cuda_host::CommitCopies(); }

template <int kPending>
void WaitForCopies() {
  cuda_host::WaitForCopies(kPending);
}

inline float Exp2(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

}  // namespace conclave::kernels::cuda
