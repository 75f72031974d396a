#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/variants.cuh>

#include "kernels/cuda/libraries/flashinfer_gqa.h"

namespace conclave::kernels::cuda {
namespace {

using Value = __nv_bfloat16;

// The library finds lengths as differences of offsets, but our page table has gaps.
template <typename Cached>
struct Params : flashinfer::BatchPrefillPagedParams<Value, Cached, Value, int32_t> {
  const int32_t* row_count = nullptr;
  const int32_t* context = nullptr;
  void* maybe_k_cache_sf = nullptr;
  void* maybe_v_cache_sf = nullptr;

  __host__ __device__ uint32_t get_qo_len(uint32_t sequence) const { return row_count[sequence]; }
  __host__ __device__ uint32_t get_kv_len(uint32_t sequence) const { return context[sequence]; }
};

template <typename Cached>
cudaError_t LaunchGqa(cudaStream_t stream, const PagedGqa& gqa) {
  const GqaSchedule& schedule = gqa.schedule;
  const auto head_values = static_cast<int64_t>(gqa.head_bytes / sizeof(Cached));
  const int64_t strides[] = {gqa.kv_heads * head_values, head_values, kGqaHeadSize};
  Params<Cached> params;
  params.paged_kv = flashinfer::paged_kv_t<Cached, int32_t>(
      gqa.kv_heads, gqa.page_tokens, kGqaHeadSize, schedule.sequences, flashinfer::QKVLayout::kHND,
      static_cast<Cached*>(gqa.keys), static_cast<Cached*>(gqa.values), strides,
      const_cast<int32_t*>(gqa.page_table), schedule.first_page, /*last_page_len=*/nullptr);
  params.maybe_k_cache_sf = gqa.key_scales;
  params.maybe_v_cache_sf = gqa.value_scales;
  params.k_sf_stride_n = params.v_sf_stride_n = 1;
  params.k_sf_stride_h = params.v_sf_stride_h = gqa.head_bytes / sizeof(float);
  params.k_sf_stride_page = params.v_sf_stride_page = gqa.kv_heads * params.k_sf_stride_h;
  params.q = static_cast<Value*>(gqa.queries);
  params.q_stride_n = gqa.heads * kGqaHeadSize;
  params.q_stride_h = kGqaHeadSize;
  params.o = static_cast<Value*>(gqa.out);
  params.max_total_num_rows = gqa.rows;
  params.num_qo_heads = gqa.heads;
  params.group_size = flashinfer::uint_fastdiv(gqa.heads / gqa.kv_heads);
  params.window_left = gqa.window - 1;
  params.sm_scale = gqa.score_scale;

  params.padded_batch_size = schedule.most_pieces;
  params.kv_chunk_size_ptr = schedule.piece_tokens;
  params.block_valid_mask = schedule.is_used;
  params.request_indices = schedule.sequence;
  params.kv_tile_indices = schedule.split;
  params.qo_tile_indices = schedule.query_tile;
  params.q_indptr = schedule.first_row;
  params.row_count = schedule.row_count;
  params.context = schedule.context;
  params.o_indptr = schedule.first_partial;
  params.merge_indptr = schedule.first_partial_of_row;

  using Windowed = flashinfer::DefaultAttention</*use_custom_mask=*/false,
                                                /*use_sliding_window=*/true,
                                                /*use_logits_soft_cap=*/false, /*use_alibi=*/false>;
  constexpr bool kHasScales = sizeof(Cached) == 1;
  return flashinfer::BatchPrefillWithPagedKVCacheDispatched<
      /*SAME_KV_STRIDES=*/true, kGqaTileQueries, kGqaHeadSize, kGqaHeadSize,
      flashinfer::PosEncodingMode::kNone, /*USE_FP16_QK_REDUCTION=*/false,
      flashinfer::MaskMode::kCausal, /*USE_TOKEN_HEAD_SF=*/kHasScales, Windowed>(
      params, static_cast<Value*>(gqa.partial_outs), gqa.partial_totals, /*enable_pdl=*/false,
      stream);
}

}  // namespace

const char* GqaWithFlashInfer(cudaStream_t stream, const PagedGqa& gqa) {
  const cudaError_t error = gqa.key_scales != nullptr ? LaunchGqa<__nv_fp8_e4m3>(stream, gqa)
                                                      : LaunchGqa<Value>(stream, gqa);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace conclave::kernels::cuda
