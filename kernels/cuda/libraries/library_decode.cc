#include "kernels/cuda/libraries/library_decode.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "kernels/cuda/attention/float8_layout.h"
#include "kernels/cuda/libraries/gqa_planner.h"
#include "kernels/cuda/libraries/library_uses.h"
#include "kernels/cuda/libraries/mla_planner.h"
#include "kernels/cuda/multiply/multiply.h"

namespace conclave::kernels::cuda {
namespace {

// So many of the GQA kernel's blocks fit in a multiprocessor's registers.
constexpr int kResidentGqaBlocks = 2;

static_assert(kGqaTileQueries == kMaxNarrowQueries);
static_assert(LatentRowFormat{Encoding::kFloat8, kMlaRowSize, kMlaRotarySize}.bytes() ==
              kMlaFloat8RowBytes);
static_assert(Float8BlockLayout{kGqaHeadSize}.scale_bytes() == sizeof(float));

// The library's offsets into the queries have 32 bits.
bool CanRead(Rows queries, Rows out) {
  return queries.count > 0 && int64_t{queries.count} * queries.width <= UINT32_MAX &&
         IsAlignedBfloat16(queries) && IsAlignedBfloat16(out);
}

// Both return false if the arrays do not fit.
bool TakeArrays(GqaPlanJob& job, Scratch memory) {
  ScratchCutter cutter(memory);
  GqaSchedule& schedule = job.schedule;
  schedule.piece_tokens = cutter.Take<int32_t>(1);
  schedule.is_used = cutter.Take<bool>(schedule.most_pieces);
  for (int32_t** array : {&schedule.sequence, &schedule.split, &schedule.query_tile}) {
    *array = cutter.Take<int32_t>(schedule.most_pieces);
  }
  for (int32_t** array : {&schedule.first_row, &schedule.row_count, &schedule.context,
                          &schedule.first_partial, &schedule.first_page}) {
    *array = cutter.Take<int32_t>(schedule.sequences + 1);
  }
  schedule.first_partial_of_row = cutter.Take<int32_t>(job.rows + 1);
  return cutter.bytes_left() > 0;
}

bool TakeArrays(MlaPlanJob& job, Scratch memory) {
  ScratchCutter cutter(memory);
  MlaSchedule& schedule = job.schedule;
  schedule.first_piece = cutter.Take<int32_t>(schedule.clusters + 1);
  for (int32_t** array :
       {&schedule.first_row, &schedule.row_count, &schedule.first_query, &schedule.first_page,
        &schedule.context, &schedule.begin, &schedule.end, &schedule.first_partial}) {
    *array = cutter.Take<int32_t>(job.most_pieces());
  }
  for (int32_t** array : {&schedule.merged_begin, &schedule.merged_end, &schedule.partials_begin,
                          &schedule.partials_end, &schedule.partials_stride}) {
    *array = cutter.Take<int32_t>(schedule.blocks());
  }
  return cutter.bytes_left() > 0;
}

// With nothing but its cache.
PagedGqa GqaOver(const PagedCache& cache) {
  PagedGqa gqa{.keys = cache.pages,
               .values = cache.pages +
                         BytesPerValue(cache.encoding) * cache.page_tokens * size_t{kGqaHeadSize},
               .head_bytes = GroupedRowBytes(cache.encoding, 1, kGqaHeadSize) * cache.page_tokens,
               .page_table = cache.page_table,
               .kv_heads = cache.kv_heads,
               .page_tokens = cache.page_tokens};
  if (cache.encoding == Encoding::kFloat8) {
    constexpr Float8BlockLayout kLayout{kGqaHeadSize};
    gqa.key_scales = cache.pages + kLayout.ScaleOffset(0);
    gqa.value_scales = cache.pages + kLayout.ScaleOffset(Float8BlockLayout::kBlockTokens);
  }
  return gqa;
}

}  // namespace

bool LibraryDecode::Attend(Rows queries, SequenceBatch batch, const PagedCache& cache,
                           const AttentionParams& params, Rows out) {
  const int heads = queries.width / cache.head_size;
  const std::optional<Library> library =
      GqaDecoderFor(heads, cache.kv_heads, cache.head_size, cache.encoding, cache.page_tokens);
  // Its merge would go through every row of a long chunk.
  if (!library || !gates_.admits(*library) || !CanRead(queries, out) || !params.chunks.empty() ||
      batch.count == 0) {
    return false;
  }
  GqaPlanJob job{
      .batch = batch,
      .rows = queries.count,
      .most_rows = kGqaTileQueries / (heads / cache.kv_heads),
      .window = params.window,
      .page_tokens = cache.page_tokens,
      .wave = std::max(kResidentGqaBlocks * memory_.multiprocessors / cache.kv_heads, 1)};
  job.schedule = {.sequences = batch.count, .most_pieces = job.PiecesFor(batch.count)};
  PagedGqa gqa = GqaOver(cache);
  ScratchCutter partials(memory_.scratch);
  gqa.partial_outs = partials.Take<uint16_t>(int64_t{job.most_partials()} * queries.width);
  gqa.partial_totals = partials.Take<float>(int64_t{job.most_partials()} * heads);
  if (partials.bytes_left() == 0) return false;
  const KeptSchedules::Place place = schedules_.Claim(
      batch,
      {static_cast<int>(*library), job.rows, job.most_rows, job.window, job.page_tokens, job.wave});
  if (!TakeArrays(job, place.memory)) return false;

  gqa.queries = queries.data;
  gqa.out = out.data;
  gqa.rows = queries.count;
  gqa.heads = heads;
  gqa.window = params.window;
  gqa.score_scale = params.score_scale;
  gqa.schedule = job.schedule;
  gates_.CountJob();
  stream_.Queue("Attend", [&] {
    if (!place.is_planned) PlanGqa(stream_.get(), job);
    if (const char* error = GqaWithFlashInfer(stream_.get(), gqa)) {
      stream_.Fail(Internal("FlashInfer cannot attend: {}", error), "Attend");
    }
  });
  return true;
}

bool LibraryDecode::AttendToLatents(Rows queries, SequenceBatch batch,
                                    const LatentAttention& attention, int row_limit, Rows out) {
  const LatentCache& cache = attention.recent;
  const int heads = queries.width / cache.format.width;
  const std::optional<Library> library = MlaDecoderFor(heads, cache.format, attention.value_width);
  if (!library || !gates_.admits(*library) || !CanRead(queries, out) || attention.window != 0 ||
      attention.compressed.pages != nullptr || attention.selected != nullptr ||
      attention.sinks != nullptr) {
    return false;
  }
  const int cluster_blocks = DivideRoundingUp(heads, kMlaTile);
  MlaPlanJob job{
      batch, queries.count,         row_limit,
      heads, cache.pages_per_block, {memory_.multiprocessors / cluster_blocks, cluster_blocks}};
  ScratchCutter partials(memory_.scratch);
  PagedMla mla{
      .queries = queries.data,
      .pages = cache.pages,
      .is_float8 = cache.format.encoding == Encoding::kFloat8,
      .page_table = cache.page_table,
      .out = out.data,
      .partial_outs = partials.Take<uint16_t>(size_t{kMlaLatentSize} * job.most_partials()),
      .partial_totals = partials.Take<float>(job.most_partials()),
      .heads = heads,
      .page_rows = cache.page_rows,
      .score_scale = attention.score_scale};
  if (partials.bytes_left() == 0 || job.schedule.clusters == 0) return false;
  const KeptSchedules::Place place = schedules_.Claim(
      batch, {static_cast<int>(*library), job.rows, row_limit, heads, job.pages_per_block});
  if (!TakeArrays(job, place.memory)) return false;

  mla.schedule = job.schedule;
  gates_.CountJob();
  stream_.Queue("AttendToLatents", [&] {
    if (!place.is_planned) PlanMla(stream_.get(), job);
    if (const char* error = MlaWithFlashInfer(stream_.get(), mla)) {
      stream_.Fail(Internal("FlashInfer cannot attend: {}", error), "AttendToLatents");
    }
  });
  return true;
}

}  // namespace conclave::kernels::cuda
