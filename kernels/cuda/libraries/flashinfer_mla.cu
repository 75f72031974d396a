#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/libraries/flashinfer_mla_float8.h"

namespace conclave::kernels::cuda {
namespace {

template <typename Traits>
cudaError_t LaunchMla(cudaStream_t stream, const PagedMla& mla) {
  using Value = __nv_bfloat16;
  using Cached = typename Traits::DTypeKV;
  constexpr bool kIsFloat8 = sizeof(Cached) == 1;
  constexpr int kRowStride = kIsFloat8 ? kMlaFloat8RowBytes : kMlaRowSize;
  const MlaSchedule& schedule = mla.schedule;
  flashinfer::MLAParams<Value, Cached, Value, int32_t> params{};
  params.q_nope = static_cast<Value*>(mla.queries);
  params.q_pe = params.q_nope + kMlaLatentSize;
  params.q_nope_stride_n = params.q_pe_stride_n = mla.heads * kMlaRowSize;
  params.q_nope_stride_h = params.q_pe_stride_h = kMlaRowSize;
  params.ckv = static_cast<Cached*>(mla.pages) + (kIsFloat8 ? 2 * kMlaRotarySize : 0);
  params.kpe = static_cast<Cached*>(mla.pages) + (kIsFloat8 ? 0 : kMlaLatentSize);
  params.ckv_stride_page = params.kpe_stride_page = mla.page_rows * kRowStride;
  params.ckv_stride_n = params.kpe_stride_n = kRowStride;
  params.kv_indices = const_cast<int32_t*>(mla.page_table);
  params.final_o = static_cast<Value*>(mla.out);
  params.o_stride_n = mla.heads * kMlaLatentSize;
  params.o_stride_h = kMlaLatentSize;
  params.partial_o = static_cast<Value*>(mla.partial_outs);
  params.partial_lse = mla.partial_totals;
  params.block_size = flashinfer::uint_fastdiv(mla.page_rows);
  params.num_heads = flashinfer::uint_fastdiv(mla.heads);
  params.sm_scale = mla.score_scale;

  params.work_indptr = schedule.first_piece;
  params.q_indptr = schedule.first_row;
  params.q_len = schedule.row_count;
  params.q_start = schedule.first_query;
  params.kv_indptr = schedule.first_page;
  params.kv_len = schedule.context;
  params.kv_start = schedule.begin;
  params.kv_end = schedule.end;
  params.partial_indptr = schedule.first_partial;
  params.merge_packed_offset_start = schedule.merged_begin;
  params.merge_packed_offset_end = schedule.merged_end;
  params.merge_partial_packed_offset_start = schedule.partials_begin;
  params.merge_partial_packed_offset_end = schedule.partials_end;
  params.merge_partial_stride = schedule.partials_stride;

  // The library's own launcher takes no traits.
  const auto kernel =
      flashinfer::mla::hopper::BatchMLAPageAttentionHopperKernel<Traits, decltype(params)>;
  constexpr size_t kSharedBytes = sizeof(typename Traits::SharedStorage);
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (error != cudaSuccess) return error;
  void* arguments[] = {&params};
  return cudaLaunchCooperativeKernel(kernel, dim3(schedule.cluster_blocks, schedule.clusters),
                                     dim3(Traits::NUM_THREADS), arguments, kSharedBytes, stream);
}

}  // namespace

const char* MlaWithFlashInfer(cudaStream_t stream, const PagedMla& mla) {
  const cudaError_t error = mla.is_float8 ? LaunchMla<Float8RowTraits>(stream, mla)
                                          : LaunchMla<MlaTraits<__nv_bfloat16>>(stream, mla);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace conclave::kernels::cuda
