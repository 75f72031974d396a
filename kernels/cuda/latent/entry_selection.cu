// Index scores go straight from the tensor cores into a shortlist, so no context needs more memory
// than another. In a step of few rows, several blocks each search a part of a row's entries, and
// one more picks among their finalists. The result is the same, since index score and index order
// entries totally.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/latent/shortlist.h"
#include "kernels/cuda/multiply/fragments.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = Shortlist::kThreads;
// Keys are the instruction's 16-row operand, and queries its 8-row one. Of each turn of channels a
// lane has one chunk, in both, as for the weights in weight_layout.h.
constexpr int kFragmentHeads = 8;
constexpr int kTurnChannels = 4 * kChunkChannels;
// A warp has the sums of so many fragments of heads at once.
constexpr int kPassFragments = 8;

struct SearchJob {
  EntrySearch search;
  SequenceBatch batch;
  int32_t* out;
  int max_parts;
  Candidate* finalists;  // [rows, max_parts, search.count]

  constexpr int heads() const { return search.heads(); }
  constexpr int fragments() const { return DivideRoundingUp(heads(), kFragmentHeads); }
  constexpr int turns() const { return DivideRoundingUp(search.keys.format.width, kTurnChannels); }
  constexpr int query_chunks() const { return fragments() * turns() * kLanes; }
};

// The search of the block's row.
struct RowSearch {
  int row;
  int table_offset = 0;
  int items = 0;  // as in EntrySearch
  int choices = 0;
  int part_items;
  int parts;
  int32_t* out;
  Candidate* finalists;

  __device__ explicit RowSearch(const SearchJob& job) : row(static_cast<int>(blockIdx.x)) {
    if (const SequenceRows* sequence = FindSequence(job.batch, row); sequence != nullptr) {
      table_offset = sequence->table_offset;
      const int visible = (PositionOfRow(*sequence, row) + 1) / job.search.keys.tokens_per_row;
      items = job.search.Items(visible);
      choices = job.search.Choices(visible);
    }
    const int count = job.search.count;
    part_items = RoundUp(max(DivideRoundingUp(items, job.max_parts), 2 * count), kThreads);
    parts = choices > count ? DivideRoundingUp(items, part_items) : 1;
    out = job.out + ptrdiff_t{row} * count;
    finalists = job.finalists + ptrdiff_t{row} * job.max_parts * count;
  }

  __device__ void WriteResult(Shortlist& shortlist) const {
    shortlist.Finish([this](int index, Candidate best) { out[index] = best.entry; });
  }
};

// A row's queries and weights, in shared memory after the shortlist.
template <typename Codec>
class Scorer {
 public:
  // Called by the whole block.
  __device__ Scorer(const SearchJob& job, int row)
      : job_(job),
        queries_(reinterpret_cast<uint4*>(SharedMemory<std::byte>() +
                                          Shortlist::SharedBytes(job.search.count))),
        weights_(reinterpret_cast<float*>(queries_ + job.query_chunks())) {
    const int width = job.search.keys.format.width;
    for (int index = ThreadIndex(); index < job.query_chunks(); index += kThreads) {
      const int head = index / kLanes / job.turns() * kFragmentHeads + FragmentRow();
      const int first = FirstChannel(index / kLanes % job.turns());
      const Values query = RowOf(job.search.queries, row) + ptrdiff_t{head} * width;
      const auto pair = [&](int step) {
        return LoadOperandPair<Codec>(query, head < job.heads() ? width : 0, first + step);
      };
      queries_[index] = {pair(0), pair(2), pair(4), pair(6)};
    }
    for (int head = ThreadIndex(); head < job.fragments() * kFragmentHeads; head += kThreads) {
      const Rows given = job.search.weights;
      weights_[head] = head >= job.heads() ? 0 : given.data != nullptr ? given.row(row)[head] : 1;
    }
    __syncthreads();
  }

  // Called by a whole warp, each lane with a key of its own or null. Never NaN.
  __device__ float IndexScore(const std::byte* own_key) const {
    // Four neighbouring lanes work together on their four keys.
    const std::byte* keys[4];
    float index_scores[4] = {};
#pragma unroll
    for (int key = 0; key < 4; ++key) keys[key] = AddressOfLane(own_key, 4 * FragmentRow() + key);
    for (int first = 0; first < job_.fragments(); first += kPassFragments) {
      AddPass(keys, first, index_scores);
    }
    float own = 0;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const float index_score = WarpReduce<4>(index_scores[key], Sum());
      if (key == FragmentRun()) own = index_score;
    }
    return fmaxf(own, -kInfinity);
  }

 private:
  __device__ static int FirstChannel(int turn) {
    return turn * kTurnChannels + FragmentRun() * kChunkChannels;
  }

  __device__ uint4 LoadChunk(const std::byte* key, int channel) const {
    const LatentRowFormat format = job_.search.keys.format;
    if (key == nullptr || channel >= format.width) return {};
    if (format.encoding == Encoding::kFloat8) return Float8Layout(format).DecodeChunk(key, channel);
    return __ldg(reinterpret_cast<const uint4*>(key) + channel / kChunkChannels);
  }

  // Adds this lane's heads among the fragments from `first` on.
  __device__ void AddPass(const std::byte* const (&keys)[4], int first,
                          float (&index_scores)[4]) const {
    float products[kPassFragments][2][4] = {};
#pragma unroll 1
    for (int turn = 0; turn < job_.turns(); ++turn) {
      uint4 chunks[4];
#pragma unroll
      for (int key = 0; key < 4; ++key) chunks[key] = LoadChunk(keys[key], FirstChannel(turn));
#pragma unroll
      for (int fragment = 0; fragment < kPassFragments; ++fragment) {
        if (first + fragment >= job_.fragments()) break;
        const uint4 query =
            queries_[((first + fragment) * job_.turns() + turn) * kLanes + LaneIndex()];
        Multiply(products[fragment][0], chunks[0], chunks[1], query);
        Multiply(products[fragment][1], chunks[2], chunks[3], query);
      }
    }
#pragma unroll
    for (int fragment = 0; fragment < kPassFragments; ++fragment) {
      if (first + fragment >= job_.fragments()) break;
      const float* weights = weights_ + ((first + fragment) * kFragmentHeads + 2 * FragmentRun());
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const float product = products[fragment][index / 4][index % 4];
        index_scores[index / 2] =
            fmaf(weights[index % 2], fmaxf(product, 0), index_scores[index / 2]);
      }
    }
  }

  __device__ static void Multiply(float (&products)[4], uint4 first, uint4 second, uint4 query) {
    Codec::Multiply(products, {first.x, second.x, first.y, second.y}, {query.x, query.y});
    Codec::Multiply(products, {first.z, second.z, first.w, second.w}, {query.z, query.w});
  }

  const SearchJob& job_;
  uint4* queries_;  // [fragments, turns, lanes]
  float* weights_;
};

// Called by a whole warp, whose lanes have neighbouring items. The first of each block stands for
// it.
__device__ Candidate RankBlock(Candidate own, int block_rows, int blocks) {
  float best = own.entry == kNoEntry ? -kInfinity
                                     : fminf(own.index_score, std::numeric_limits<float>::max());
  for (int distance = 1; distance < block_rows; distance *= 2) {
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
  }
  if (own.entry == kNoEntry || own.entry % block_rows != 0) return {};
  const int block = own.entry / block_rows;
  return {block == blocks - 1 ? kInfinity : best, block};
}

// blockIdx.y is the part.
template <typename Codec>
__global__ void __launch_bounds__(kThreads, 3) SearchKernel(SearchJob job) {
  const RowSearch search(job);
  const int part = static_cast<int>(blockIdx.y);
  const int count = job.search.count;
  if (part >= search.parts) return;
  if (search.choices <= count) {
    for (int index = ThreadIndex(); index < count; index += kThreads) {
      search.out[index] = index < search.choices ? job.search.EntryOf(search.row, index) : kNoEntry;
    }
    return;
  }

  const Scorer<Codec> scorer(job, search.row);
  Shortlist shortlist(count);
  const int end = min((part + 1) * search.part_items, search.items);
  for (int first = part * search.part_items; first < end; first += kThreads) {
    const int item = first + ThreadIndex();
    const int entry = item < end ? job.search.EntryOf(search.row, item) : kNoEntry;
    const std::byte* key =
        item < end ? FindRow(job.search.keys, search.table_offset, entry).address() : nullptr;
    const Candidate own{scorer.IndexScore(key), entry};
    shortlist.Offer(job.search.ranks_blocks ? RankBlock(own, job.search.block_rows, search.choices)
                                            : own);
  }
  if (search.parts == 1) return search.WriteResult(shortlist);
  shortlist.Finish(
      [&](int index, Candidate best) { search.finalists[part * count + index] = best; });
}

__global__ void __launch_bounds__(kThreads) PickFinalistsKernel(SearchJob job) {
  const RowSearch search(job);
  if (search.parts == 1) return;
  Shortlist shortlist(job.search.count);
  const int end = search.parts * job.search.count;
  for (int first = 0; first < end; first += kThreads) {
    const int index = first + ThreadIndex();
    shortlist.Offer(index < end ? search.finalists[index] : Candidate{});
  }
  search.WriteResult(shortlist);
}

}  // namespace

void SelectEntries(cudaStream_t stream, Scratch scratch, int multiprocessors,
                   const EntrySearch& search, SequenceBatch batch, int32_t* out) {
  constexpr int kBlocksPerMultiprocessor = 4;
  // With more, picking among the finalists would take longer than the parts.
  constexpr size_t kMaxParts = 64;
  const int rows = search.queries.count;
  if (rows == 0 || search.count == 0) return;
  const size_t wanted = kBlocksPerMultiprocessor * multiprocessors / rows;
  const size_t room = scratch.bytes / sizeof(Candidate) / search.count / rows;
  const int parts = static_cast<int>(std::clamp<size_t>(std::min(wanted, room), 1, kMaxParts));
  const SearchJob job{search, batch, out, parts, reinterpret_cast<Candidate*>(scratch.data)};
  const size_t list_bytes = Shortlist::SharedBytes(search.count);
  const size_t scorer_bytes =
      sizeof(uint4) * job.query_chunks() + sizeof(float) * job.fragments() * kFragmentHeads;
  Launch(search.keys.format.encoding == Encoding::kFloat16 ? SearchKernel<Float16Cache>
                                                           : SearchKernel<Bfloat16Cache>,
         {dim3(rows, parts), dim3(kThreads), list_bytes + scorer_bytes}, stream, job);
  if (parts > 1) Launch(PickFinalistsKernel, {dim3(rows), dim3(kThreads), list_bytes}, stream, job);
}

}  // namespace conclave::kernels::cuda
