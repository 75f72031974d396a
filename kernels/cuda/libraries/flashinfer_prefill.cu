#include <flashinfer/attention/hopper/default_params.cuh>
#include <flashinfer/attention/hopper/prefill_sm90.cuh>
#include <flashinfer/attention/hopper/variants.cuh>

#include "kernels/cuda/libraries/flashinfer_prefill.h"

namespace conclave::kernels::cuda {
namespace {

using Value = cutlass::bfloat16_t;
using Params = flashinfer::SinglePrefillParams<Value, Value, Value>;

// FlashInfer's own dispatcher would drop the launch's error.
template <int kKeySize>
cudaError_t LaunchPrefill(cudaStream_t stream, Params params) {
  constexpr int kValueSize = 128;
  constexpr auto kTile = flashinfer::getCTATileSize<kKeySize, kValueSize, /*CAUSAL=*/true>();
  static_assert(std::get<0>(kTile) == kFlashInferTileRows);
  using Traits = flashinfer::AttentionKernelTraits<
      /*USE_TMA_LOAD_KV=*/true, kKeySize, kValueSize, std::get<0>(kTile), std::get<1>(kTile),
      /*NUM_STAGES=*/2, Value, Value, Value, int32_t, flashinfer::StandardAttention>;
  return flashinfer::SinglePrefillWithKVCacheKernelTraitsDispatched<
      Traits, /*LEFT_SLIDING_WINDOW=*/false, /*CAUSAL=*/true>(params, stream);
}

}  // namespace

const char* PrefillWithFlashInfer(cudaStream_t stream, const DensePrefill& prefill) {
  const Params params{.q_ptr = static_cast<Value*>(prefill.queries.data),
                      .k_ptr = static_cast<Value*>(prefill.keys.data),
                      .v_ptr = static_cast<Value*>(prefill.values.data),
                      .o_ptr = static_cast<Value*>(prefill.out.data),
                      .lse_ptr = nullptr,
                      .additional_params = {0, prefill.score_scale, nullptr, nullptr, nullptr},
                      .q_stride_n = prefill.queries.row_stride,
                      .k_stride_n = prefill.keys.row_stride,
                      .v_stride_n = prefill.values.row_stride,
                      .o_stride_n = prefill.out.row_stride,
                      .q_stride_h = prefill.queries.head_stride,
                      .k_stride_h = prefill.keys.head_stride,
                      .v_stride_h = prefill.values.head_stride,
                      .o_stride_h = prefill.out.head_stride,
                      .qo_len = prefill.rows,
                      .kv_len = prefill.context,
                      .num_qo_heads = prefill.heads,
                      .num_kv_heads = prefill.kv_heads,
                      .group_size = prefill.heads / prefill.kv_heads,
                      .window_left = -1,
                      .causal = true};
  const cudaError_t error = prefill.key_size == 128 ? LaunchPrefill<128>(stream, params)
                                                    : LaunchPrefill<192>(stream, params);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace conclave::kernels::cuda
