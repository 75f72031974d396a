#include "kernels/cuda/latent_gpu.h"

#include <vector>

#include "base/status.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/rows/rowwise.h"
#include "kernels/cuda/runtime/limits.h"

namespace conclave::kernels::cuda {
namespace {

absl::Status CheckOperands(LatentRowFormat format, int max_width) {
  if (format.encoding == Encoding::kFloat32) {
    return Unimplemented(
        "CUDA needs a 16-bit or FP8 KV cache, found float32; --device cpu has no such limit");
  }
  return CheckAtMost(format.width, max_width, "channels in a cached row");
}

absl::Status CheckSearch(const EntrySearch& search) {
  RETURN_IF_ERROR(CheckOperands(search.keys.format, kMaxSearchKeyWidth));
  RETURN_IF_ERROR(CheckAtMost(search.heads(), kMaxSearchHeads, "heads in an indexer"));
  return CheckAtMost(search.count, kMaxSelectedEntries, "selected entries");
}

struct RowRange {
  int first;
  int count;
};

std::vector<RowRange> RowsBelow(int row_limit, Chunks chunks, int rows) {
  std::vector<RowRange> ranges;
  int next = 0;
  for (const SequenceRows& chunk : chunks) {
    if (chunk.row_count < row_limit) continue;
    if (chunk.first_row > next) ranges.push_back({next, chunk.first_row - next});
    next = chunk.first_row + chunk.row_count;
  }
  if (rows > next) ranges.push_back({next, rows - next});
  return ranges;
}

class LatentGpu final : public LatentOperations {
 public:
  LatentGpu(Stream& stream, Multiplier& multiplier, LibraryPrefill& prefill, LibraryDecode& decode,
            const AttentionMemory& memory)
      : stream_(stream),
        multiplier_(multiplier),
        prefill_(prefill),
        decode_(decode),
        memory_(memory) {}

  void CopyRuns(Runs from, RunCounts counts, Runs to) override {
    stream_.QueueCall("CopyRuns", cuda::CopyRuns, from, counts, to);
  }

  void ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) override {
    multiplier_.MultiplyHeads(HeadsOf(in, in.width / matrices.heads),
                              {in.count, matrices.heads, matrices.inputs}, matrices.table,
                              matrices.outputs, HeadsOf(out, out.width / matrices.heads));
  }

  void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) override {
    stream_.QueueCall("NormAndRotateTail", cuda::NormAndRotateTail, heads, rotation, factors);
  }

  void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) override {
    stream_.QueueCall("StoreLatents", cuda::StoreLatents, rows, batch, cache);
  }

  void EncodeLatents(Rows rows, LatentRowFormat format, std::byte* out) override {
    stream_.QueueCall("EncodeLatents", cuda::EncodeLatents, rows, format, out);
  }

  void RotateAndStoreLatents(const LatentInputs& in, SequenceBatch batch,
                             const LatentCache& cache) override {
    stream_.QueueCall("RotateAndStoreLatents", cuda::RotateAndStoreLatents, in, batch, cache);
  }

  void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       Rows out) override {
    AttendBelow(kNoRowLimit, queries, batch, attention, out);
  }

  void AttendMla(const MlaAttention& mla, SequenceBatch batch, Rows out) override {
    const int row_limit = mla.selected != nullptr ? kNoRowLimit : prefill_.FewestRowsToExpand(mla);
    if (row_limit == kNoRowLimit) return LatentOperations::AttendMla(mla, batch, out);
    RotateAndStoreLatents(mla.inputs, batch, mla.cache);
    AttendAbsorbed(mla, batch, row_limit, out);
    for (const SequenceRows& chunk : mla.chunks) {
      if (chunk.row_count >= row_limit) prefill_.Expand(mla, chunk, out);
    }
  }

  void Compress(Rows values, Rows gates, SequenceBatch batch,
                const Compressor& compressor) override {
    stream_.QueueCall("Compress", cuda::Compress, values, gates, batch, compressor);
  }

  void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) override {
    stream_.Fail(CheckSearch(search), "SelectEntries");
    stream_.QueueCall("SelectEntries", cuda::SelectEntries, memory_.scratch,
                      memory_.multiprocessors, search, batch, out);
  }

  void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                   Rows out) override {
    stream_.QueueCall("ReadStreams", cuda::ReadStreams, memory_.scratch, streams, connection,
                      returns, out);
  }

  void SumStreams(Rows streams, const float* weights, Rows out) override {
    stream_.QueueCall("SumStreams", cuda::SumStreams, streams, weights, out);
  }

  void WriteStreams(Rows in, Rows returns, Rows streams) override {
    stream_.QueueCall("WriteStreams", cuda::WriteStreams, in, returns, streams);
  }

 private:
  void AttendBelow(int row_limit, Rows queries, SequenceBatch batch,
                   const LatentAttention& attention, Rows out) {
    if (decode_.AttendToLatents(queries, batch, attention, row_limit, out)) return;
    stream_.Fail(CheckOperands(attention.recent.format, kMaxLatentWidth), "AttendToLatents");
    stream_.Fail(CheckAtMost(attention.value_width, kMaxLatentValueWidth, "channels in a value"),
                 "AttendToLatents");
    stream_.QueueCall("AttendToLatents", cuda::AttendToLatents, memory_, queries, batch, attention,
                      row_limit, out);
  }

  // For the rows between the chunks that are expanded. The queries have been rotated.
  void AttendAbsorbed(const MlaAttention& mla, SequenceBatch batch, int row_limit, Rows out) {
    const std::vector<RowRange> ranges = RowsBelow(row_limit, mla.chunks, out.count);
    if (ranges.empty()) return;
    for (const auto [first, count] : ranges) {
      const Rows queries = mla.inputs.queries.slice(first, count);
      const Rows absorbed = mla.absorbed().slice(first, count);
      ProjectHeads(queries, mla.to_latent, absorbed);
      CopyRuns(HeadsOf(queries, mla.query_size(), mla.to_latent.inputs),
               {count, mla.to_latent.heads, mla.inputs.factors.width},
               HeadsOf(absorbed, mla.cache.format.width, mla.to_latent.outputs));
    }
    AttendBelow(row_limit, mla.absorbed(), batch, mla.over_latents(), mla.attended());
    for (const auto [first, count] : ranges) {
      ProjectHeads(mla.attended().slice(first, count), mla.from_latent, out.slice(first, count));
    }
  }

  Stream& stream_;
  Multiplier& multiplier_;
  LibraryPrefill& prefill_;
  LibraryDecode& decode_;
  const AttentionMemory memory_;
};

}  // namespace

std::unique_ptr<LatentOperations> MakeLatentOperations(Stream& stream, Multiplier& multiplier,
                                                       LibraryPrefill& prefill,
                                                       LibraryDecode& decode,
                                                       const AttentionMemory& memory) {
  return std::make_unique<LatentGpu>(stream, multiplier, prefill, decode, memory);
}

}  // namespace conclave::kernels::cuda
