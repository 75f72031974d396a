// The operands of attention in shared memory, and the copies that bring them there.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/attention_plan.h"
#include "kernels/cuda/attention/cache_encoding.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda {

// A query's softmax advances by tiles that start at multiples of this, whatever the block's shape.
inline constexpr int kTileTokens = 32;
// A tensor-core instruction takes so many queries, and so many channels or positions.
inline constexpr int kFragmentSize = 16;

static_assert(kSplitTokens % kTileTokens == 0 && kPageTokenMultiple % kFragmentSize == 0);

// A block of kWarps, each with kFragments fragments of queries. Heads are padded to kChannels.
template <int kPaddedChannels, int kBlockWarps, int kWarpFragments>
struct AttentionShape {
  static constexpr int kChannels = kPaddedChannels;
  static constexpr int kFragments = kWarpFragments;
  static constexpr int kThreads = kBlockWarps * kLanes;
  static constexpr int kWarpQueries = kFragments * kFragmentSize;
  static constexpr int kQueries = kBlockWarps * kWarpQueries;
  // The tiles in shared memory at once. With three, the largest heads would not fit every card.
  static constexpr int kStages = kChannels > 128 ? 2 : 3;

  // Of the queries, and then so many tiles of keys and values.
  static constexpr size_t OperandBytes(size_t tiles) {
    return (kQueries + tiles * 2 * kTileTokens) * kChannels * sizeof(uint16_t);
  }
};

// A chunk among rows of kChannels operands in shared memory. A row's chunks are permuted by its
// index, so that the eight rows of a matrix load lie in different banks.
template <int kChannels>
struct SharedChunk {
  static constexpr int kPerRow = kChannels / kChunkChannels;
  static constexpr int kPairs = kChunkChannels / 2;

  uint32_t offset = 0;

  // Modulo 8, neither step may share a bit with the row or chunk that it starts from. A step by
  // constants takes one instruction at most, which spares the registers a table of addresses.
  __device__ SharedChunk Step(unsigned rows, unsigned chunks = 0) const {
    return {(offset ^ (rows ^ chunks) % 8 * kChunkBytes) +
            (rows * kPerRow + chunks / 8 * 8) * kChunkBytes};
  }
  __device__ std::byte* At(unsigned rows, unsigned chunks = 0) const {
    return SharedMemory<std::byte>() + Step(rows, chunks).offset;
  }
  __device__ uint32_t& Pair(unsigned rows, unsigned pairs) const {
    return reinterpret_cast<uint32_t*>(At(rows, pairs / kPairs))[pairs % kPairs];
  }
};

// Where a query is, in the queries and in the output.
__device__ inline ptrdiff_t QueryOffset(const AttentionJob& job, const AttentionTask& task,
                                        int query) {
  const ptrdiff_t row = task.plan.rows.first_row + query / job.group;
  const int head = task.kv_head * job.group + query % job.group;
  return row * job.queries.width + head * job.cache.head_size;
}

// The part of a block's operands that does not depend on how the cache is stored.
template <typename OperandCodec, typename BlockShape>
class QueryTiles {
 public:
  using Codec = OperandCodec;
  using Shape = BlockShape;
  using Operands = SharedChunk<Shape::kChannels>;

  __device__ QueryTiles(const AttentionJob& job, const AttentionTask& task)
      : job_(job), task_(task) {}

  // This warp's.
  __device__ Operands queries() const { return Operands().Step(WarpIndex() * Shape::kWarpQueries); }

  // Each lane finds one query, so that the warp divides once.
  __device__ void LoadQueries(int first_query) const {
    constexpr int kRowsAtOnce = 8;
    constexpr int kLanePairs = Shape::kChannels / 2 / kLanes;
    const ptrdiff_t found = QueryOffset(job_, task_, first_query + LaneIndex()) / 2;
#pragma unroll 1
    for (int first = 0; first < Shape::kWarpQueries; first += kRowsAtOnce) {
      float2 pairs[kRowsAtOnce * kLanePairs];
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row) {
        const ptrdiff_t offset = __shfl_sync(kAllLanes, found, first + row);
#pragma unroll
        for (int turn = 0; turn < kLanePairs; ++turn) {
          const int channel = 2 * (turn * kLanes + LaneIndex());
          const bool valid =
              first_query + first + row < task_.end_query && channel < job_.cache.head_size;
          pairs[row * kLanePairs + turn] =
              valid ? RowOf(job_.queries, 0).Pair(offset + channel / 2) : float2{0, 0};
        }
      }
#pragma unroll
      for (int index = 0; index < kRowsAtOnce * kLanePairs; ++index) {
        queries().Pair(first + index / kLanePairs, index % kLanePairs * kLanes + LaneIndex()) =
            Codec::ToOperands(pairs[index].x, pairs[index].y);
      }
    }
  }

 protected:
  __device__ bool InTask(int position) const {
    return position >= task_.begin && position < task_.end;
  }
  __device__ bool FragmentInTask(int start) const {
    return start + kFragmentSize > task_.begin && start < task_.end;
  }

  const AttentionJob& job_;
  const AttentionTask& task_;
};

// The operands from a cache that is stored as the tensor cores take it.
template <typename Codec, typename Shape>
class SixteenBitTiles : public QueryTiles<Codec, Shape> {
  using Base = QueryTiles<Codec, Shape>;
  using Base::job_;
  using Base::task_;

 public:
  using Base::Base;
  using typename Base::Operands;

  // Once a tile has been awaited, the one so far ahead of it may be fetched.
  static constexpr int kAhead = Shape::kStages - 1;
  static constexpr size_t kBytes = Shape::OperandBytes(Shape::kStages);

  __device__ Operands keys(unsigned tile) const {
    return Operands().Step(Shape::kQueries + tile % Shape::kStages * 2 * kTileTokens);
  }
  __device__ Operands values(unsigned tile) const { return keys(tile).Step(kTileTokens); }

  // Commits one group of copies, which is empty beyond the task's last tile. Positions outside the
  // task become zeros, since they may be unwritten or on a page that is gone.
  __device__ void Fetch(int tile) const {
    if (tile * kTileTokens < task_.end) {
#pragma unroll 1
      for (int first = 0; first < kTileTokens; first += kFragmentSize) {
        FetchFragment(tile * kTileTokens + first, keys(tile).Step(first));
      }
    }
    CommitCopies();
  }

  // The whole block calls this, when it has done with the tile before.
  __device__ void Await(int /*tile*/) const {
    WaitForCopies<kAhead - 1>();
    __syncthreads();
  }

 private:
  using Pair = typename Codec::Pair;

  // A fragment's positions lie on one page.
  __device__ void FetchFragment(int start, Operands to) const {
    const bool any = this->FragmentInTask(start);
    const Pair* from =
        any ? FindKey<Codec>(job_.cache, task_.plan.rows.table_offset, task_.kv_head, start)
            : reinterpret_cast<const Pair*>(job_.cache.pages);
    if (job_.cache.head_size % kChunkChannels == 0) {
      CopyChunks(start, from, to);
    } else {
      CopyPairs(start, from, to);
    }
  }

  __device__ void CopyChunks(int start, const Pair* from, Operands to) const {
    constexpr int kRowsAtOnce = Shape::kThreads / Operands::kPerRow;
    static_assert(kFragmentSize % kRowsAtOnce == 0);
    const int row = ThreadIndex() / Operands::kPerRow;
    const int chunk = ThreadIndex() % Operands::kPerRow;
    const int head_pairs = job_.cache.head_size / 2;
    const bool in_head = chunk * Operands::kPairs < head_pairs;
    const Pair* key = from + row * head_pairs + (in_head ? chunk * Operands::kPairs : 0);
    to = to.Step(row, chunk);
#pragma unroll
    for (int step = 0; step < kFragmentSize; step += kRowsAtOnce) {
      const bool valid = in_head && this->InTask(start + row + step);
      Codec::DecodeChunk(to.At(step), key, valid);
      Codec::DecodeChunk(to.At(kTileTokens + step), key + PairsToValue(job_.cache), valid);
      key += kRowsAtOnce * head_pairs;
    }
  }

  __device__ void CopyPairs(int start, const Pair* from, Operands to) const {
    constexpr int kPairs = Shape::kChannels / 2;
    const int head_pairs = job_.cache.head_size / 2;
#pragma unroll 1
    for (int index = ThreadIndex(); index < kFragmentSize * kPairs; index += Shape::kThreads) {
      const int row = index / kPairs;
      const int pair = index % kPairs;
      const bool valid = pair < head_pairs && this->InTask(start + row);
      const int key = row * head_pairs + pair;
      to.Pair(row, pair) = valid ? Codec::DecodePair(from[key]) : 0;
      to.Pair(kTileTokens + row, pair) =
          valid ? Codec::DecodePair(from[key + PairsToValue(job_.cache)]) : 0;
    }
  }
};

}  // namespace conclave::kernels::cuda
