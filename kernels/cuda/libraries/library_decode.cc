#include "kernels/cuda/libraries/library_decode.h"

#include "base/status.h"
#include "kernels/cuda/libraries/mla_planner.h"
#include "kernels/cuda/multiply/multiply.h"

namespace conclave::kernels::cuda {
namespace {

bool SuitsMla(Rows queries, const LatentAttention& attention, Rows out) {
  const LatentRowFormat format = attention.recent.format;
  const auto is_plain = [](Rows rows) {
    return rows.type == Encoding::kBfloat16 && HasAlignedRuns(rows);
  };
  // Its offsets into the queries have 32 bits.
  if (int64_t{queries.count} * queries.width > UINT32_MAX) return false;
  // Its FP8 rows have no bfloat16 channels for RoPE, as ours do.
  return format.encoding == Encoding::kBfloat16 &&
         FlashInferHasMla(queries.width / format.width, format.width, attention.value_width) &&
         attention.window == 0 && attention.compressed.pages == nullptr &&
         attention.sinks == nullptr && is_plain(queries) && is_plain(out) && queries.count > 0;
}

void TakeArrays(MlaPlanJob& job, ScratchCutter& cutter) {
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
}

}  // namespace

bool LibraryDecode::AttendToLatents(Rows queries, SequenceBatch batch,
                                    const LatentAttention& attention, int row_limit, Rows out) {
  if (!gates_.admits(Library::kMlaDecode) || !SuitsMla(queries, attention, out)) return false;
  const LatentCache& cache = attention.recent;
  const int heads = queries.width / kMlaRowSize;
  const int cluster_blocks = DivideRoundingUp(heads, kMlaTile);
  MlaPlanJob job{
      batch, queries.count,         row_limit,
      heads, cache.pages_per_block, {memory_.multiprocessors / cluster_blocks, cluster_blocks}};
  ScratchCutter cutter(memory_.scratch);
  TakeArrays(job, cutter);
  const PagedMla mla{
      .queries = queries.data,
      .pages = cache.pages,
      .page_table = cache.page_table,
      .out = out.data,
      .partial_outs = cutter.Take<uint16_t>(size_t{kMlaLatentSize} * job.most_partials()),
      .partial_totals = cutter.Take<float>(job.most_partials()),
      .heads = heads,
      .page_rows = cache.page_rows,
      .score_scale = attention.score_scale,
      .schedule = job.schedule};
  if (cutter.bytes_left() == 0 || job.schedule.clusters == 0) return false;

  gates_.CountJob();
  stream_.Queue("AttendToLatents", [&] {
    PlanMla(stream_.get(), job);
    if (const char* error = MlaWithFlashInfer(stream_.get(), mla)) {
      stream_.Fail(Internal("FlashInfer cannot attend: {}", error), "AttendToLatents");
    }
  });
  return true;
}

}  // namespace conclave::kernels::cuda
