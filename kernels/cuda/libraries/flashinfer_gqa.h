// GQA for sequences of few rows over the paged cache, by FlashInfer's kernel for tensor cores. The
// host harness stands in for it. Its source is slow to compile, so this header includes little.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace conclave::kernels::cuda {

inline constexpr int kGqaHeadSize = 128;
// A block takes all of a sequence's queries for one key head, and has room for so many.
inline constexpr int kGqaTileQueries = 16;

constexpr bool FlashInferHasGqa(int heads, int kv_heads, int head_size) {
  return head_size == kGqaHeadSize && heads / kv_heads <= kGqaTileQueries;
}

// The positions of a context that the kernel divides among pieces. They start at the first that
// the sequence's first row sees. A window of 0 is none.
constexpr int GqaSpan(int context, int window) {
  return window > 0 && window - 1 + kGqaTileQueries < context ? window - 1 + kGqaTileQueries
                                                              : context;
}

// What each block is to do, in device memory. A piece is a sequence over a range of its span, and
// has a block for each key head. Each piece gives a partial result for each of its rows.
struct GqaSchedule {
  int sequences = 0;
  int most_pieces = 0;

  int32_t* piece_tokens = nullptr;  // one value

  // For each piece.
  bool* is_used = nullptr;
  int32_t* sequence = nullptr;
  int32_t* split = nullptr;       // which of the sequence's pieces it is
  int32_t* query_tile = nullptr;  // always the first

  // For each sequence.
  int32_t* first_row = nullptr;
  int32_t* row_count = nullptr;
  int32_t* context = nullptr;
  int32_t* first_partial = nullptr;  // of [row_count][pieces]
  // In the page table; times the tokens of a page, under 2^32. One more value ends the table.
  int32_t* first_page = nullptr;

  // For each row, and then the end. A row with no partial result becomes zeros.
  int32_t* first_partial_of_row = nullptr;
};

// Addresses and strides are multiples of 16 bytes. All is bfloat16 but the cache, which may be FP8.
struct PagedGqa {
  void* queries = nullptr;  // [rows, heads, kGqaHeadSize], as is `out`
  void* out = nullptr;
  // Those of the first head of page 0. Each has page_tokens rows.
  void* keys = nullptr;
  void* values = nullptr;
  void* key_scales = nullptr;  // float32; null unless the cache is FP8
  void* value_scales = nullptr;
  size_t head_bytes = 0;  // from a head to the next; a page is its heads end to end
  const int32_t* page_table = nullptr;
  void* partial_outs = nullptr;     // [partials, heads, kGqaHeadSize]
  float* partial_totals = nullptr;  // [partials, heads], as logarithms
  int rows = 0;
  int heads = 0;
  int kv_heads = 0;
  int page_tokens = 0;
  int window = 0;
  float score_scale = 1;
  GqaSchedule schedule;
};

// Two launches: the pieces, and their merge. Returns null, or else why nothing was queued.
const char* GqaWithFlashInfer(cudaStream_t stream, const PagedGqa& gqa);

}  // namespace conclave::kernels::cuda
