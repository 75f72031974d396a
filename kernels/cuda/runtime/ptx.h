// Every PTX instruction that the kernels use; all exist from sm_80 on. The tests' host harness
// replaces this header, so whatever is added here must be emulated there.
//
// In the fragment layouts below, a lane has group = lane / 4 and pair = 2 * (lane % 4), and a
// 32-bit register holds two neighbouring 16-bit elements, the first in its low half.
#pragma once

#include <cstddef>
#include <cstdint>

namespace conclave::kernels::cuda {

// The block's dynamic shared memory, aligned to 128 bytes.
template <typename T>
__device__ __forceinline__ T* SharedMemory() {
  extern __shared__ __align__(128) std::byte dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// C (16 x 8) += A (16 x 16) * B (16 x 8), by all 32 lanes together.
//   a[i]            A[group + 8 * (i % 2)][pair + 8 * (i / 2)] and the next column
//   b[i]            B[pair + 8 * i][group] and the next row
//   accumulator[i]  C[group + 8 * (i / 2)][pair + i % 2]
__device__ __forceinline__ void MmaBfloat16(float (&accumulator)[4], const uint32_t (&a)[4],
                                            const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ __forceinline__ void MmaFloat16(float (&accumulator)[4], const uint32_t (&a)[4],
                                           const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Loads four 8 x 8 matrices of 16-bit elements, by all 32 lanes together. Lane 8 * i + r passes
// row r of matrix i, aligned to 16 bytes. out[i] is matrix i's [group][pair] and the next column.
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(shared_row))
               : "memory");
}

// The same, but out[i] is matrix i's [pair][group] and the next row.
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&out)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(shared_row))
               : "memory");
}

// Starts a copy of 16 bytes between addresses aligned to 16. If not `valid`, it writes zeros and
// reads nothing.
__device__ __forceinline__ void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// Closes a group, possibly empty, of the copies that this thread has started.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the newest kPending of this thread's groups. Other threads see the data only
// after a barrier.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Multiplies a pair of bfloat16 by one of `factors`, and adds the same one of `addends`. It rounds
// once, and keeps subnormals.
__device__ __forceinline__ uint32_t MultiplyAddPair(uint32_t pair, uint32_t factors,
                                                    uint32_t addends, int which) {
  const auto twice = [which](uint32_t both) {
    uint16_t first;
    uint16_t second;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(first), "=h"(second) : "r"(both));
    asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(which == 0 ? first : second));
    return both;
  };
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(twice(factors)), "r"(twice(addends)));
  return pair;
}

// The word's bytes 2 * pair and the next, each sign-extended to 16 bits.
__device__ __forceinline__ uint32_t ExtendBytePair(uint32_t word, int pair) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(pair == 0 ? 0x9180 : 0xB3A2));
  return word;
}

// (word & mask) | bits, which the compiler makes two instructions if both are constants.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// 2^exponent in one instruction, within 2 ulp, and exact for 0. A subnormal result becomes zero.
__device__ __forceinline__ float Exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

}  // namespace conclave::kernels::cuda
