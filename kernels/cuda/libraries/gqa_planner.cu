#include <algorithm>

#include "kernels/cuda/libraries/gqa_planner.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

// A shorter piece would not repay its partial result.
constexpr int kLeastPieceTokens = 128;

// It is 0 for a sequence that gets no piece.
__device__ int SpanOf(const GqaPlanJob& job, int index) {
  if (index >= job.batch.count) return 0;
  const SequenceRows& rows = job.batch.sequences[index];
  if (rows.row_count == 0 || rows.row_count > job.most_rows) return 0;
  return GqaSpan(rows.first_position + rows.row_count, job.window);
}

template <typename Combine>
__device__ int OverSequences(const GqaPlanJob& job, Combine combine, auto value_of) {
  int own = 0;
  for (int index = ThreadIndex(); index < job.batch.count; index += ThreadCount()) {
    if (const int span = SpanOf(job, index); span > 0) own = combine(own, value_of(index, span));
  }
  return BlockReduce(own, combine);
}

__device__ int ChoosePieceTokens(const GqaPlanJob& job) {
  const int allowed = job.PiecesFor(OverSequences(job, Sum(), [](int, int) { return 1; }));
  const int longest = OverSequences(job, Largest(), [](int, int span) { return span; });
  int low = kLeastPieceTokens / kPageTokenMultiple;
  for (int high = DivideRoundingUp(longest, kPageTokenMultiple); low < high;) {
    const int middle = (low + high) / 2;
    const int pieces = OverSequences(job, Sum(), [middle](int, int span) {
      return DivideRoundingUp(span, middle * kPageTokenMultiple);
    });
    if (pieces > allowed) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low * kPageTokenMultiple;
}

__device__ void WriteSequence(const GqaPlanJob& job, int index, int pieces, int first_piece,
                              int first_partial) {
  const GqaSchedule& schedule = job.schedule;
  const SequenceRows rows = job.batch.sequences[index];
  schedule.first_row[index] = rows.first_row;
  schedule.row_count[index] = rows.row_count;
  schedule.context[index] = rows.first_position + rows.row_count;
  schedule.first_page[index] = rows.table_offset;
  schedule.first_partial[index] = first_partial;
  for (int row = 0; row < rows.row_count; ++row) {
    schedule.first_partial_of_row[rows.first_row + row] = first_partial + row * pieces;
  }
  for (int split = 0; split < pieces; ++split) {
    schedule.sequence[first_piece + split] = index;
    schedule.split[first_piece + split] = split;
  }
}

// One block.
__global__ void PlanGqaKernel(GqaPlanJob job) {
  const GqaSchedule& schedule = job.schedule;
  const int piece_tokens = ChoosePieceTokens(job);
  const int end_of_pages = OverSequences(job, Largest(), [&](int index, int /*span*/) {
    const SequenceRows& rows = job.batch.sequences[index];
    return rows.table_offset +
           DivideRoundingUp(rows.first_position + rows.row_count, job.page_tokens);
  });
  if (ThreadIndex() == 0) {
    *schedule.piece_tokens = piece_tokens;
    schedule.first_page[job.batch.count] = end_of_pages;
  }

  int all_pieces = 0;
  int all_partials = 0;
  int all_rows = 0;
  for (int first = 0; first < job.batch.count; first += ThreadCount()) {
    const int index = first + ThreadIndex();
    const int rows = index < job.batch.count ? job.batch.sequences[index].row_count : 0;
    const int pieces = DivideRoundingUp(SpanOf(job, index), piece_tokens);
    const int first_piece = all_pieces + BlockRunningSum(pieces) - pieces;
    const int first_partial = all_partials + BlockRunningSum(pieces * rows) - pieces * rows;
    if (rows > 0) WriteSequence(job, index, pieces, first_piece, first_partial);
    all_pieces += BlockReduce(pieces, Sum());
    all_partials += BlockReduce(pieces * rows, Sum());
    all_rows += BlockReduce(rows, Sum());
  }
  for (int row = all_rows + ThreadIndex(); row <= job.rows; row += ThreadCount()) {
    schedule.first_partial_of_row[row] = all_partials;
  }
  for (int piece = ThreadIndex(); piece < schedule.most_pieces; piece += ThreadCount()) {
    schedule.is_used[piece] = piece < all_pieces;
    schedule.query_tile[piece] = 0;
  }
}

}  // namespace

void PlanGqa(cudaStream_t stream, const GqaPlanJob& job) {
  Launch(PlanGqaKernel, {dim3(1), dim3(ThreadsFor(job.batch.count, 256)), kCollectiveBytes}, stream,
         job);
}

}  // namespace conclave::kernels::cuda
