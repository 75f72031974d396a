#include <algorithm>

#include "kernels/cuda/libraries/mla_planner.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

// Lengths on the line are in tiles. Loading a row's queries and writing its result take about as
// long as two.
constexpr int kRowOverhead = 2;
// A shorter share would not repay its partial result.
constexpr int kLeastShare = 4;

struct PlannedRow {
  int context = 0;
  int first_page = 0;
  int tiles = 0;  // none if it gets no piece; padding has an empty one

  constexpr int length() const { return tiles > 0 ? kRowOverhead + tiles : 0; }
};

__device__ PlannedRow FindPlannedRow(const MlaPlanJob& job, int row) {
  if (row >= job.rows) return {};
  int low = 0;
  for (int high = job.batch.count; low < high;) {
    const int middle = (low + high) / 2;
    const SequenceRows& sequence = job.batch.sequences[middle];
    if (sequence.row_count > 0 && sequence.first_row + sequence.row_count <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == job.batch.count || !HoldsRow(job.batch.sequences[low], row)) return {.tiles = 1};
  const SequenceRows& sequence = job.batch.sequences[low];
  if (sequence.row_count >= job.row_limit) return {};
  const int context = sequence.first_position + row - sequence.first_row + 1;
  return {context, sequence.table_offset * job.pages_per_block,
          DivideRoundingUp(context, kMlaTile)};
}

// Where a row's tiles lie on the line, and in which clusters' shares.
struct Stretch {
  int start;
  int share;
  int first_cluster;
  int last_cluster;

  constexpr Stretch(int end, int tiles, int each_share)
      : start(end - tiles),
        share(each_share),
        first_cluster(start / share),
        last_cluster((end - 1) / share) {}

  constexpr int pieces() const { return last_cluster - first_cluster + 1; }
  // The next row that is cut starts in this one's last cluster at the earliest, so they share none.
  constexpr int first_slot() const { return 2 * first_cluster; }
  constexpr int PositionAt(int cluster) const {
    return std::max(cluster * share - start, 0) * kMlaTile;
  }
};

__device__ void WritePieces(const MlaPlanJob& job, int row, PlannedRow planned, Stretch stretch,
                            int first_piece) {
  const MlaSchedule& schedule = job.schedule;
  for (int index = 0; index < stretch.pieces(); ++index) {
    const int piece = first_piece + index;
    const int cluster = stretch.first_cluster + index;
    schedule.first_row[piece] = row;
    schedule.row_count[piece] = 1;
    schedule.first_query[piece] = 0;
    schedule.first_page[piece] = planned.first_page;
    schedule.context[piece] = planned.context;
    schedule.begin[piece] = stretch.PositionAt(cluster);
    schedule.end[piece] =
        cluster == stretch.last_cluster ? planned.context : stretch.PositionAt(cluster + 1);
    schedule.first_partial[piece] =
        stretch.pieces() == 1 ? MlaSchedule::kWhole : (stretch.first_slot() + index) * job.heads;
  }
  // It begins the work of every cluster that no earlier row reaches.
  const int earlier_length = stretch.start - kRowOverhead;
  for (int cluster = DivideRoundingUp(earlier_length, stretch.share);
       cluster <= stretch.last_cluster; ++cluster) {
    schedule.first_piece[cluster] = first_piece + std::max(cluster - stretch.first_cluster, 0);
  }
}

// The blocks of all its clusters but the last share out the row's heads.
__device__ void WriteMerges(const MlaPlanJob& job, int row, Stretch stretch) {
  const MlaSchedule& schedule = job.schedule;
  const int blocks = (stretch.pieces() - 1) * schedule.cluster_blocks;
  for (int index = 0; index < blocks; ++index) {
    const int block = stretch.first_cluster * schedule.cluster_blocks + index;
    const int first_head = index * job.heads / blocks;
    schedule.merged_begin[block] = row * job.heads + first_head;
    schedule.merged_end[block] = row * job.heads + (index + 1) * job.heads / blocks;
    schedule.partials_begin[block] = stretch.first_slot() * job.heads + first_head;
    schedule.partials_end[block] = (stretch.first_slot() + stretch.pieces()) * job.heads;
    schedule.partials_stride[block] = job.heads;
  }
}

// One block.
__global__ void PlanMlaKernel(MlaPlanJob job) {
  const MlaSchedule& schedule = job.schedule;
  for (int block = ThreadIndex(); block < schedule.blocks(); block += ThreadCount()) {
    schedule.merged_begin[block] = schedule.merged_end[block] = 0;
  }
  int own_length = 0;
  for (int row = ThreadIndex(); row < job.rows; row += ThreadCount()) {
    own_length += FindPlannedRow(job, row).length();
  }
  const int length = BlockReduce(own_length, Sum());
  const int share = std::max(DivideRoundingUp(length, schedule.clusters), int{kLeastShare});
  __syncthreads();

  int earlier_length = 0;
  int earlier_pieces = 0;
  for (int first = 0; first < job.rows; first += ThreadCount()) {
    const int row = first + ThreadIndex();
    const PlannedRow planned = FindPlannedRow(job, row);
    const Stretch stretch(earlier_length + BlockRunningSum(planned.length()), planned.tiles, share);
    const int pieces = planned.tiles > 0 ? stretch.pieces() : 0;
    const int first_piece = earlier_pieces + BlockRunningSum(pieces) - pieces;
    if (pieces > 0) {
      WritePieces(job, row, planned, stretch, first_piece);
      WriteMerges(job, row, stretch);
    }
    earlier_length += BlockReduce(planned.length(), Sum());
    earlier_pieces += BlockReduce(pieces, Sum());
  }
  for (int cluster = DivideRoundingUp(length, share) + ThreadIndex(); cluster <= schedule.clusters;
       cluster += ThreadCount()) {
    schedule.first_piece[cluster] = earlier_pieces;
  }
}

}  // namespace

void PlanMla(cudaStream_t stream, const MlaPlanJob& job) {
  Launch(PlanMlaKernel, {dim3(1), dim3(ThreadsFor(job.rows, 256)), kCollectiveBytes}, stream, job);
}

}  // namespace conclave::kernels::cuda
