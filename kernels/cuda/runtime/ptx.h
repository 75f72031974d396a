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

// 2^exponent in one instruction, within 2 ulp, and exact for 0. A subnormal result becomes zero.
__device__ __forceinline__ float Exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

}  // namespace conclave::kernels::cuda
