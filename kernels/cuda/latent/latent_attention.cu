// One kernel serves prefill and decode. A block copies the next tile of items while it multiplies
// the last, and loads only what its row sees.
#include <algorithm>
#include <numbers>

#include "kernels/cuda/attention/attention_finish.h"
#include "kernels/cuda/attention/attention_tasks.h"
#include "kernels/cuda/latent/latent_attention_plan.h"
#include "kernels/cuda/latent/latent_attention_warp.h"
#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kMaxWarps = kTaskHeads / kWarpHeads * kSlices;
// Shared memory has two stages of items, the warps' scores, and the task.
constexpr size_t kStageBytes = size_t{kTileItems} * kItemStride;
constexpr size_t kScoresOffset = 2 * kStageBytes;
constexpr size_t kTaskOffset = kScoresOffset + kMaxWarps * kWarpScoreBytes;

// Tiles of 16-bit rows take the stages in turn. FP8 rows arrive in the second, and are decoded into
// the first. A tile is named by its first item.
class LatentTiles {
 public:
  __device__ LatentTiles(const LatentAttention& attention, int position)
      : attention_(attention), cache_(attention.recent), position_(position) {}

  // Starts to copy a tile, of which each lane knows one row. Returns a bit for each that is kept.
  __device__ unsigned Fetch(int tile, RowPlace place) const {
    const std::byte* own = place.address();
    const int recent_bytes = static_cast<int>(cache_.format.bytes());
    const int compressed_bytes = static_cast<int>(attention_.compressed.format.bytes());
    std::byte* stage = Stage(is_float8() ? 1 : tile / kTileItems % 2);
#pragma unroll 1
    for (int item = WarpIndex(); item < kTileItems; item += WarpCount()) {
      const std::byte* row = AddressOfLane(own, item);
      const int row_bytes = IsCompressed(tile + item) ? compressed_bytes : recent_bytes;
      const int bytes = is_float8() ? row_bytes : 2 * padded_width();
#pragma unroll 1
      for (int offset = LaneIndex() * kChunkBytes; offset < bytes; offset += kLanes * kChunkBytes) {
        const bool valid = row != nullptr && offset < row_bytes;
        CopyAsync16(stage + (item * kItemStride + offset), valid ? row + offset : cache_.pages,
                    valid);
      }
    }
    CommitCopies();
    return __ballot_sync(kAllLanes, own != nullptr);
  }

  // Returns the operands of the tile that was fetched last. The next may then be fetched.
  __device__ const std::byte* Await(int tile) const {
    WaitForCopies<0>();
    __syncthreads();
    if (!is_float8()) return Stage(tile / kTileItems % 2);
#pragma unroll 1
    for (int item = WarpIndex(); item < kTileItems; item += WarpCount()) {
      const Float8Layout layout(IsCompressed(tile + item) ? attention_.compressed.format
                                                          : cache_.format);
      const int start = item * kItemStride;
#pragma unroll 1
      for (int channel = LaneIndex() * kChunkChannels; channel < padded_width();
           channel += kLanes * kChunkChannels) {
        *reinterpret_cast<uint4*>(Stage(0) + (start + 2 * channel)) =
            layout.DecodeChunk(Stage(1) + start, channel);
      }
    }
    __syncthreads();
    return Stage(0);
  }

 private:
  __device__ static std::byte* Stage(int index) {
    return SharedMemory<std::byte>() + index * kStageBytes;
  }
  __device__ bool is_float8() const { return cache_.format.encoding == Encoding::kFloat8; }
  __device__ int padded_width() const { return RoundUp(cache_.format.width, kTurnChannels); }
  __device__ bool IsCompressed(int item) const {
    return attention_.compressed.pages != nullptr && item >= attention_.RecentRows(position_);
  }

  const LatentAttention& attention_;
  const LatentCache& cache_;
  const int position_;
};

template <typename Codec>
__device__ void RunTask(const LatentJob& job, const LatentTask& task) {
  auto* shared_scores = reinterpret_cast<float4*>(SharedMemory<std::byte>() + kScoresOffset);
  const auto find = [&](int tile) { return task.FindItem(job, tile + LaneIndex()); };
  const LatentTiles tiles(job.attention, task.position);
  int tile = task.begin;
  unsigned next_visible = tile < task.end ? tiles.Fetch(tile, find(tile)) : 0;
  RowPlace next_place = find(tile + kTileItems);
  LatentWarp<Codec> warp(job, task);
  // Even a task that sees nothing has a partial result to write.
  do {
    const bool first_split = tile == task.begin;
    const int split_end = std::min(tile + task.split_items, task.end);
    warp.BeginSplit(tile == 0 && job.attention.sinks != nullptr);
    for (; tile < split_end; tile += kTileItems) {
      const std::byte* items = tiles.Await(tile);
      const unsigned visible = next_visible;
      if (tile + kTileItems < task.end) next_visible = tiles.Fetch(tile + kTileItems, next_place);
      next_place = find(tile + 2 * kTileItems);
      warp.AddTile(items, visible, shared_scores);
    }
    warp.EndSplit(first_split, tile >= task.end);
  } while (tile < task.end);
}

template <typename Codec>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1)
    AttendToLatentsKernel(LatentJob job, uint32_t* counter) {
  ForEachTask(
      job, counter,
      *reinterpret_cast<TaskBoard<LatentTask>*>(SharedMemory<std::byte>() + kTaskOffset),
      [&](SpreadRule rule, int index, LatentTask& task) {
        return FindLatentTask(job, rule, index, task);
      },
      [&](const LatentTask& task) { RunTask<Codec>(job, task); });
}

}  // namespace

void AttendToLatents(cudaStream_t stream, const AttentionMemory& memory, Rows queries,
                     SequenceBatch batch, const LatentAttention& attention, int row_limit,
                     Rows out) {
  // The scratch then holds the splits of enough rows to fill half of a large card without them.
  constexpr int kMaxTasksPerRow = 64;
  if (queries.count == 0) return;
  const LatentRowFormat format = attention.recent.format;
  const int heads = queries.width / format.width;
  const int head_tiles = DivideRoundingUp(heads, kTaskHeads);
  const LatentJob job{
      .queries = queries,
      .out = out,
      .batch = batch,
      .row_limit = row_limit,
      .attention = attention,
      .score_scale = static_cast<float>(attention.score_scale * std::numbers::log2e),
      .partials = {memory.scratch, heads, attention.value_width},
      .parked = memory.parked,
      .head_tiles = head_tiles,
      .max_splits = DivideRoundingUp(kMaxTasksPerRow, head_tiles)};
  const int warps = heads > kWarpHeads ? kMaxWarps : kSlices;
  const int blocks = memory.multiprocessors * AttentionMemory::kResidentThreads / (warps * kLanes);
  Launch(format.encoding == Encoding::kFloat16 ? AttendToLatentsKernel<Float16Cache>
                                               : AttendToLatentsKernel<Bfloat16Cache>,
         {dim3(blocks), dim3(warps * kLanes), kTaskOffset + sizeof(TaskBoard<LatentTask>)}, stream,
         job, memory.task_counters);
  LaunchFinish(stream, memory, job);
}

}  // namespace conclave::kernels::cuda
