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

// It rounds to float32 first, which changes nothing as long as that is exact.
inline uint32_t MultiplyAddPair(uint32_t pair, uint32_t factors, uint32_t addends, int which) {
  const auto widen = [](uint32_t both, int half) {
    return __builtin_bit_cast(float, both >> 16 * half << 16);
  };
  uint32_t result = 0;
  for (int half = 0; half < 2; ++half) {
    const float value = widen(pair, half) * widen(factors, which) + widen(addends, which);
    const auto bits = __builtin_bit_cast(uint32_t, value);
    result |= (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16 * half;
  }
  return result;
}

inline uint32_t ExtendBytePair(uint32_t word, int pair) {
  const auto extend = [word](int byte) {
    return uint32_t{static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte))};
  };
  return extend(2 * pair) | extend(2 * pair + 1) << 16;
}

inline uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

inline float Exp2(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

}  // namespace conclave::kernels::cuda
