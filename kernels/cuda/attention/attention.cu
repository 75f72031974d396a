// One kernel serves prefill and decode, in two shapes. A wide block shares each tile of the cache
// among many queries. A narrow one is a single warp, so that a step's splits keep as many
// independent streams of copies in flight as shared memory allows.
#include <algorithm>
#include <limits>
#include <numbers>
#include <string>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/attention_finish.h"
#include "kernels/cuda/attention/attention_plan.h"
#include "kernels/cuda/attention/attention_tasks.h"
#include "kernels/cuda/attention/attention_tiles.h"
#include "kernels/cuda/attention/attention_warp.h"
#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/attention/float8_tiles.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kMaxHeadSize = 256;

template <typename Tiles, typename Shape = typename Tiles::Shape>
__device__ void RunTask(const AttentionJob& job, const AttentionTask& task) {
  constexpr int kSplitTiles = kSplitTokens / kTileTokens;
  const Tiles tiles(job, task);
  const int first_tile = task.begin / kTileTokens;
  const int end_tile = DivideRoundingUp(task.end, kTileTokens);
#pragma unroll 1
  for (int tile = first_tile; tile < first_tile + Tiles::kAhead; ++tile) tiles.Fetch(tile);

  const int first_query = task.first_query + WarpIndex() * Shape::kWarpQueries;
  const bool has_queries = first_query < task.end_query;
  if (has_queries) tiles.LoadQueries(first_query);
  WarpAttention<typename Tiles::Codec, Shape> warp(job, task, first_query);
  // Even a task that sees nothing has a partial result to write.
  int tile = first_tile;
  do {
    const bool first_split = tile == first_tile;
    const int split_end = std::min((tile / kSplitTiles + 1) * kSplitTiles, end_tile);
    warp.BeginSplit();
    for (; tile < split_end; ++tile) {
      tiles.Await(tile);
      tiles.Fetch(tile + Tiles::kAhead);
      if (has_queries) {
        warp.AddTile(tile * kTileTokens, tiles.queries(), tiles.keys(tile), tiles.values(tile));
      }
    }
    if (has_queries) warp.EndSplit(first_split, tile >= end_tile);
  } while (tile < end_tile);
}

template <typename Tiles, typename Shape = typename Tiles::Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    AttendKernel(AttentionJob job, uint32_t* counter) {
  ForEachTask(
      job, counter,
      *reinterpret_cast<TaskBoard<AttentionTask>*>(SharedMemory<std::byte>() + Tiles::kBytes),
      [&](SpreadRule rule, int index, AttentionTask& task) {
        return FindTask<Shape::kQueries>(job, rule, index, task);
      },
      [&](const AttentionTask& task) { RunTask<Tiles>(job, task); });
}

// A failure stays in cudaGetLastError.
int SharedBytesOfABlock() {
  int device = 0;
  int bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  return bytes;
}

template <typename Tiles, typename Shape = typename Tiles::Shape>
void LaunchAttend(cudaStream_t stream, const AttentionMemory& memory, const AttentionJob& job) {
  constexpr size_t kSharedBytes = Tiles::kBytes + sizeof(TaskBoard<AttentionTask>);
  // The system takes this for each block, and the limit for one block leaves it out.
  constexpr int kReservedSharedBytes = 1024;
  const int by_memory = (SharedBytesOfABlock() + kReservedSharedBytes) /
                        static_cast<int>(kSharedBytes + kReservedSharedBytes);
  const int blocks = memory.multiprocessors *
                     std::clamp(by_memory, 1, AttentionMemory::kResidentThreads / Shape::kThreads);
  Launch(AttendKernel<Tiles>, {dim3(blocks), dim3(Shape::kThreads), kSharedBytes}, stream, job,
         memory.task_counters + (Shape::kQueries == kMaxNarrowQueries ? 0 : 1));
}

template <typename Shape>
void LaunchForEncoding(cudaStream_t stream, const AttentionMemory& memory,
                       const AttentionJob& job) {
  if (job.cache.encoding == Encoding::kFloat8) {
    return LaunchAttend<Float8Tiles<Shape>>(stream, memory, job);
  }
  VisitCacheCodec(job.cache.encoding, [&]<typename Codec>(Codec) {
    LaunchAttend<SixteenBitTiles<Codec, Shape>>(stream, memory, job);
  });
}

template <int kChannels>
void LaunchBothShapes(cudaStream_t stream, const AttentionMemory& memory, const AttentionJob& job) {
  // A second fragment of queries halves the loads from shared memory, if its sums fit the
  // registers.
  using Wide = AttentionShape<kChannels, 4, kChannels <= 128 ? 2 : 1>;
  using Narrow = AttentionShape<kChannels, 1, 1>;
  static_assert(Narrow::kQueries == kMaxNarrowQueries);
  if (!job.IsNarrow(job.queries.count)) LaunchForEncoding<Wide>(stream, memory, job);
  if (job.IsNarrow(1) && !job.leaves_narrow) LaunchForEncoding<Narrow>(stream, memory, job);
}

// nvcc cannot compile the format strings of base/status.h.
absl::Status Refuse(const std::string& needed, const std::string& found) {
  return absl::UnimplementedError("attention on CUDA needs " + needed + ", found " + found +
                                  "; --device cpu has no such limit");
}

}  // namespace

absl::Status Attend(cudaStream_t stream, const AttentionMemory& memory, Rows queries,
                    SequenceBatch batch, const PagedCache& cache, AttentionParams params,
                    TakenByLibraries taken, Rows out) {
  if (queries.count == 0) return absl::OkStatus();
  if (cache.head_size % 2 != 0 || cache.head_size > kMaxHeadSize) {
    return Refuse("an even head size of at most " + std::to_string(kMaxHeadSize),
                  std::to_string(cache.head_size));
  }
  if (cache.encoding == Encoding::kFloat32) {
    return Refuse("an FP8, bfloat16 or float16 KV cache",
                  std::string(EncodingName(cache.encoding)));
  }
  const AttentionJob job{
      .queries = queries,
      .out = out,
      .batch = batch,
      .row_limit = taken.row_limit,
      .leaves_narrow = taken.narrow,
      .cache = cache,
      .group = queries.width / cache.head_size / cache.kv_heads,
      .window = params.window > 0 ? params.window : std::numeric_limits<int>::max(),
      .score_scale = static_cast<float>(params.score_scale * std::numbers::log2e),
      .partials = {memory.scratch, queries.width / cache.head_size, cache.head_size},
      .parked = memory.parked,
      .late_sinks = params.sinks};
  if (job.leaves_narrow && job.IsNarrow(queries.count)) return absl::OkStatus();
  if (cache.head_size <= 64) {
    LaunchBothShapes<64>(stream, memory, job);
  } else if (cache.head_size <= 128) {
    LaunchBothShapes<128>(stream, memory, job);
  } else {
    LaunchBothShapes<kMaxHeadSize>(stream, memory, job);
  }
  LaunchFinish(stream, memory, job);
  return absl::OkStatus();
}

}  // namespace conclave::kernels::cuda
