// Absorbed MLA over the paged cache, by FlashInfer's kernel for sm_90. The host harness stands in
// for it. Its source is slow to compile, so this header includes little.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace conclave::kernels::cuda {

inline constexpr int kMlaLatentSize = 512;
inline constexpr int kMlaRotarySize = 64;
inline constexpr int kMlaRowSize = kMlaLatentSize + kMlaRotarySize;
// A cached row in FP8 has RoPE's channels as bfloat16, then the codes, then float32 scales.
inline constexpr int kMlaRowScales = 4;
inline constexpr int kMlaFloat8RowBytes = 2 * kMlaRotarySize + kMlaLatentSize + 4 * kMlaRowScales;
// A block takes so many heads, and so many cached rows at a time.
inline constexpr int kMlaTile = 64;

// With fewer heads, over half of each multiply would be padding.
constexpr bool FlashInferHasMla(int heads, int row_size, int latent_size) {
  return heads > kMlaTile / 2 && heads <= 2 * kMlaTile && row_size == kMlaRowSize &&
         latent_size == kMlaLatentSize;
}

// What each block is to do, in device memory. The blocks of a cluster share out the heads of the
// same pieces. A query is one head of one row, and is numbered row * heads + head.
struct MlaSchedule {
  int clusters = 0;
  int cluster_blocks = 0;

  int32_t* first_piece = nullptr;  // for each cluster, and then the end

  // For each piece, which is some rows of a sequence over a range of its context.
  int32_t* first_row = nullptr;
  int32_t* row_count = nullptr;
  int32_t* first_query = nullptr;  // counted from first_row's
  int32_t* first_page = nullptr;   // in the page table; times the rows of a page, under 2^32
  int32_t* context = nullptr;
  int32_t* begin = nullptr;  // a multiple of kMlaTile, as is `end` unless it is the context's
  int32_t* end = nullptr;
  int32_t* first_partial = nullptr;  // or kWhole, if it writes the output itself

  // For each block, once all pieces are done: query i of [merged_begin, merged_end) is made of
  // partials_begin + i, and of every partials_stride-th after it, up to partials_end.
  int32_t* merged_begin = nullptr;
  int32_t* merged_end = nullptr;
  int32_t* partials_begin = nullptr;
  int32_t* partials_end = nullptr;
  int32_t* partials_stride = nullptr;

  static constexpr int32_t kWhole = -1;

  constexpr int blocks() const { return clusters * cluster_blocks; }
};

// All values are bfloat16 but the cache's, which may be FP8. They lie at multiples of 16 bytes. No
// mask is applied within a piece's range.
struct PagedMla {
  void* queries = nullptr;  // [rows, heads, kMlaRowSize]
  void* pages = nullptr;    // [pages, page_rows, kMlaRowSize]
  bool is_float8 = false;
  const int32_t* page_table = nullptr;
  void* out = nullptr;              // [rows, heads, kMlaLatentSize]
  void* partial_outs = nullptr;     // [partials, kMlaLatentSize]
  float* partial_totals = nullptr;  // [partials], as logarithms
  int heads = 0;
  int page_rows = 0;
  float score_scale = 1;
  MlaSchedule schedule;
};

// Its blocks wait for each other, so there may be only one for each multiprocessor. Returns null,
// or else why nothing was queued.
const char* MlaWithFlashInfer(cudaStream_t stream, const PagedMla& mla);

}  // namespace conclave::kernels::cuda
