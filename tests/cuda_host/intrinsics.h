// What nvcc declares in every .cu file, as far as the kernels may use it. The harness includes it
// ahead of each one.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "tests/cuda_host/execution.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.

#define __launch_bounds__(...)
// On the host this would silently be a thread's own variable. Use SharedMemory().
#undef __shared__

inline constexpr int warpSize = conclave::kernels::cuda_host::kWarpSize;

#define CONCLAVE_CALLER \
  conclave::kernels::cuda_host::Site site = conclave::kernels::cuda_host::Site::current()

inline void __syncthreads(CONCLAVE_CALLER) { conclave::kernels::cuda_host::SynchronizeBlock(site); }
inline void __syncwarp(unsigned mask = conclave::kernels::cuda_host::kAllLanes, CONCLAVE_CALLER) {
  conclave::kernels::cuda_host::SynchronizeWarp(mask, site);
}
inline unsigned __ballot_sync(unsigned mask, int predicate, CONCLAVE_CALLER) {
  return conclave::kernels::cuda_host::Ballot(mask, predicate != 0, site);
}
inline int __any_sync(unsigned mask, int predicate, CONCLAVE_CALLER) {
  return __ballot_sync(mask, predicate, site) != 0;
}
inline int __all_sync(unsigned mask, int predicate, CONCLAVE_CALLER) {
  return __ballot_sync(mask, !predicate, site) == 0;
}

#define CONCLAVE_SHUFFLE(name, kind)                                                            \
  template <typename T>                                                                         \
  T name(unsigned mask, T value, int operand, int width = warpSize, CONCLAVE_CALLER) {          \
    static_assert(sizeof(T) <= sizeof(uint64_t));                                               \
    uint64_t bits = 0;                                                                          \
    std::memcpy(&bits, &value, sizeof(T));                                                      \
    bits = ShuffleBits(conclave::kernels::cuda_host::Shuffle::kind, mask, bits, operand, width, \
                       site);                                                                   \
    std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));                                  \
    return value;                                                                               \
  }
CONCLAVE_SHUFFLE(__shfl_sync, kIndex)
CONCLAVE_SHUFFLE(__shfl_up_sync, kUp)
CONCLAVE_SHUFFLE(__shfl_down_sync, kDown)
CONCLAVE_SHUFFLE(__shfl_xor_sync, kXor)
#undef CONCLAVE_SHUFFLE
#undef CONCLAVE_CALLER

// A grid's threads run one at a time, so fences are empty and atomics are plain.
inline void __threadfence() {}
inline void __threadfence_block() {}

#define CONCLAVE_ATOMIC(name, result)                 \
  template <typename T>                               \
  T name(T* address, std::type_identity_t<T> value) { \
    const T old = *address;                           \
    *address = (result);                              \
    return old;                                       \
  }
CONCLAVE_ATOMIC(atomicAdd, old + value)
CONCLAVE_ATOMIC(atomicSub, old - value)
CONCLAVE_ATOMIC(atomicExch, value)
CONCLAVE_ATOMIC(atomicMin, value < old ? value : old)
CONCLAVE_ATOMIC(atomicMax, old < value ? value : old)
CONCLAVE_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
CONCLAVE_ATOMIC(atomicAnd, (old & value))
CONCLAVE_ATOMIC(atomicOr, old | value)
#undef CONCLAVE_ATOMIC

template <typename T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

template <typename T>
T __ldg(const T* address) {
  conclave::kernels::cuda_host::CheckGlobal(address);
  return *address;
}
template <typename T>
T __ldcg(const T* address) {
  return __ldg(address);
}
template <typename T>
T __ldcs(const T* address) {
  return __ldg(address);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t{a} * b) >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> min(A a, B b) {
  using Common = std::common_type_t<A, B>;
  if constexpr (std::is_floating_point_v<Common>) return fmin(a, b);
  return static_cast<Common>(b) < static_cast<Common>(a) ? b : a;
}
template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> max(A a, B b) {
  using Common = std::common_type_t<A, B>;
  if constexpr (std::is_floating_point_v<Common>) return fmax(a, b);
  return static_cast<Common>(a) < static_cast<Common>(b) ? b : a;
}

// The fast functions are exact here. They are macros because the C library declares these names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define rsqrtf(value) (1.0f / sqrtf(value))
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __fsqrt_rn(float value) { return sqrtf(value); }

// NOLINTEND(readability-identifier-naming)
