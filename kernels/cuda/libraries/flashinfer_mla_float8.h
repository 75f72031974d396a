// Makes FlashInfer's MLA for Hopper read our FP8 rows where they lie. As it comes, it wants the
// scales in an array of their own, and RoPE's channels as FP8 with one scale for the whole cache.
// Two of its functions are specialised, those that copy a tile of rows to shared memory and widen
// it there. Its pipeline, multiplies and softmax are as they were. Only nvcc can read this.
#pragma once

#include <flashinfer/attention/mla_hopper.cuh>

#include "kernels/cuda/libraries/flashinfer_mla.h"

namespace conclave::kernels::cuda {

template <typename Cached>
using MlaTraits = flashinfer::mla::hopper::HopperKernelTraits<
    /*CAUSAL=*/false, /*NUM_STAGES=*/2, kMlaLatentSize, kMlaRotarySize, kMlaTile, kMlaTile,
    __nv_bfloat16, Cached, __nv_bfloat16, int32_t>;

// The library's own loader then copies RoPE's channels just as it does from a bfloat16 cache. A
// stage has room for them, since it later holds the softmax's weights there.
struct WideRotaryTraits : MlaTraits<__nv_fp8_e4m3> {
  using Wide = MlaTraits<__nv_bfloat16>;
  static constexpr auto UPCAST_STRIDE_KPE = Wide::UPCAST_STRIDE_KPE;
  static constexpr auto LANES_PER_ROW_KPE = Wide::LANES_PER_ROW_KPE;
  static constexpr auto INNER_LOADS_KPE = Wide::INNER_LOADS_KPE;
  static constexpr auto SWIZZLE_MODE_KPE_RAW = Wide::SWIZZLE_MODE_KPE;
};

struct Float8RowTraits : WideRotaryTraits {
  struct SharedStorage : WideRotaryTraits::SharedStorage {
    alignas(16) float scales[NUM_STAGES][kMlaTile][kMlaRowScales];
  };
  static_assert(sizeof(SharedStorage::PerStageKV::p) == sizeof(SharedStorage::kpe_bf16));
  static_assert(sizeof(SharedStorage) <= 227 << 10);
};

}  // namespace conclave::kernels::cuda

namespace flashinfer::mla::hopper {

using conclave::kernels::cuda::Float8RowTraits;

// Eight lanes share a row, and the first of them has the offset of its first code.
template <bool kMayOverhang>
__device__ __forceinline__ void LoadRowsAndScales(Float8RowTraits::SharedStorage* shared,
                                                  __nv_fp8_e4m3* codes, __nv_fp8_e4m3* rotary,
                                                  uint32_t end, uint32_t first, uint32_t stage,
                                                  int64_t (*code_offsets)[2],
                                                  int64_t (*rotary_offsets)[2]) {
  load_kv<kMayOverhang, conclave::kernels::cuda::WideRotaryTraits>(
      shared, codes, rotary, end, first, stage, code_offsets, rotary_offsets);
  if (threadIdx.x % 8 != 0) return;
#pragma unroll
  for (uint32_t turn = 0; turn < Float8RowTraits::NUM_MMA_KV; ++turn) {
    const uint32_t row = turn * 16 + threadIdx.x / 8;
    const auto* scales = reinterpret_cast<const float*>(codes + code_offsets[turn / 2][turn % 2] +
                                                        Float8RowTraits::HEAD_DIM_CKV);
    cp_async::pred_load_128b<cp_async::PrefetchMode::kNoPrefetch, SharedMemFillMode::kFillZero>(
        shared->scales[stage][row], scales, first + row < end);
  }
}

template <>
__device__ __forceinline__ void load_kv<true, Float8RowTraits>(
    Float8RowTraits::SharedStorage* shared, __nv_fp8_e4m3* codes, __nv_fp8_e4m3* rotary,
    uint32_t end, uint32_t first, uint32_t stage, int64_t (*code_offsets)[2],
    int64_t (*rotary_offsets)[2]) {
  LoadRowsAndScales<true>(shared, codes, rotary, end, first, stage, code_offsets, rotary_offsets);
}

template <>
__device__ __forceinline__ void load_kv<false, Float8RowTraits>(
    Float8RowTraits::SharedStorage* shared, __nv_fp8_e4m3* codes, __nv_fp8_e4m3* rotary,
    uint32_t end, uint32_t first, uint32_t stage, int64_t (*code_offsets)[2],
    int64_t (*rotary_offsets)[2]) {
  LoadRowsAndScales<false>(shared, codes, rotary, end, first, stage, code_offsets, rotary_offsets);
}

// The second warp group calls it, and a thread takes 16 bytes at a time. A scale is a power of
// two, so nothing is rounded.
template <>
__device__ __forceinline__ void repack_fp8_kv_to_bf16<Float8RowTraits>(
    Float8RowTraits::SharedStorage* shared, uint32_t stage, float, float, const float*, uint32_t,
    const int32_t*, uint_fastdiv, uint32_t) {
  using Traits = Float8RowTraits;
  constexpr uint32_t kThreads = Traits::NUM_QK_THREADS;
  constexpr uint32_t kPerRow = Traits::UPCAST_STRIDE_CKV;
  constexpr uint32_t kPerScale = kPerRow / conclave::kernels::cuda::kMlaRowScales;
  const uint32_t thread = threadIdx.x - Traits::NUM_COPY_THREADS;
  const auto* codes = reinterpret_cast<const b128_t*>(shared->kv_o_smem[stage].ckv);
  auto* latents = reinterpret_cast<b128_t*>(shared->ckv_bf16);
#pragma unroll 4
  for (uint32_t row = thread / kPerRow; row < Traits::CTA_TILE_KV; row += kThreads / kPerRow) {
    const uint32_t piece = thread % kPerRow;
    b128_t narrow = codes[get_swizzle_offset<Traits::SWIZZLE_MODE_CKV, kPerRow>(row, piece)];
    alignas(16) __nv_bfloat162 pairs[8];
    vec_cast<__nv_bfloat16, __nv_fp8_e4m3>::cast<16>(reinterpret_cast<__nv_bfloat16*>(pairs),
                                                     reinterpret_cast<__nv_fp8_e4m3*>(&narrow));
    const auto scale = __float2bfloat162_rn(shared->scales[stage][row][piece / kPerScale]);
#pragma unroll
    for (__nv_bfloat162& pair : pairs) pair = __hmul2(pair, scale);
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      latents[get_swizzle_offset<Traits::SWIZZLE_MODE_CKV, 2 * kPerRow>(row, 2 * piece + half)] =
          reinterpret_cast<const b128_t*>(pairs)[half];
    }
  }
  const auto* rotary = reinterpret_cast<const b128_t*>(shared->kv_o_smem[stage].p);
#pragma unroll
  for (uint32_t first = 0; first < sizeof shared->kpe_bf16 / sizeof(b128_t); first += kThreads) {
    reinterpret_cast<b128_t*>(shared->kpe_bf16)[first + thread] = rotary[first + thread];
  }
  cutlass::arch::fence_view_async_shared();
}

}  // namespace flashinfer::mla::hopper
