#include "kernels/cuda/latent/latent_gpu.h"

#include <string_view>

#include "base/status.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/cuda/rows/rowwise.h"

namespace conclave::kernels::cuda {
namespace {

absl::Status CheckAtMost(int found, int limit, std::string_view what) {
  if (found <= limit) return absl::OkStatus();
  return Unimplemented("CUDA takes at most {} {}, found {}; --device cpu has no such limit", limit,
                       what, found);
}

absl::Status CheckOperands(LatentRowFormat format, int max_width) {
  if (format.encoding == Encoding::kFloat32) {
    return Unimplemented(
        "CUDA needs a 16-bit or FP8 KV cache, found float32; --device cpu has no such limit");
  }
  return CheckAtMost(format.width, max_width, "channels in a cached row");
}

absl::Status CheckSearch(const EntrySearch& search) {
  RETURN_IF_ERROR(CheckOperands(search.keys.format, kMaxSearchKeyWidth));
  RETURN_IF_ERROR(CheckAtMost(search.weights.width, kMaxSearchHeads, "heads in an indexer"));
  return CheckAtMost(search.count, kMaxSelectedEntries, "selected entries");
}

class LatentGpu final : public LatentOperations {
 public:
  LatentGpu(Stream& stream, Multiplier& multiplier, const AttentionMemory& memory)
      : stream_(stream), multiplier_(multiplier), memory_(memory) {}

  void CopyRuns(Runs from, RunCounts counts, Runs to) override {
    Queue("CopyRuns", cuda::CopyRuns, from, counts, to);
  }

  void ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) override {
    multiplier_.MultiplyHeads(HeadsOf(in, in.width / matrices.heads),
                              {in.count, matrices.heads, matrices.inputs}, matrices.table,
                              matrices.outputs, HeadsOf(out, out.width / matrices.heads));
  }

  void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) override {
    Queue("NormAndRotateTail", cuda::NormAndRotateTail, heads, rotation, factors);
  }

  void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) override {
    Queue("StoreLatents", cuda::StoreLatents, rows, batch, cache);
  }

  void RotateAndStoreLatents(const LatentInputs& in, SequenceBatch batch,
                             const LatentCache& cache) override {
    Queue("RotateAndStoreLatents", cuda::RotateAndStoreLatents, in, batch, cache);
  }

  void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       Rows out) override {
    stream_.Fail(CheckOperands(attention.recent.format, kMaxLatentWidth), "AttendToLatents");
    Queue("AttendToLatents", cuda::AttendToLatents, memory_, queries, batch, attention, out);
  }

  void Compress(Rows values, Rows gates, SequenceBatch batch,
                const Compressor& compressor) override {
    Queue("Compress", cuda::Compress, values, gates, batch, compressor);
  }

  void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) override {
    stream_.Fail(CheckSearch(search), "SelectEntries");
    Queue("SelectEntries", cuda::SelectEntries, memory_.scratch, memory_.multiprocessors, search,
          batch, out);
  }

  void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                   Rows out) override {
    Queue("ReadStreams", cuda::ReadStreams, memory_.scratch, streams, connection, returns, out);
  }

  void WriteStreams(Rows in, Rows returns, Rows streams) override {
    Queue("WriteStreams", cuda::WriteStreams, in, returns, streams);
  }

 private:
  void Queue(const char* operation, auto launch, const auto&... arguments) {
    stream_.Queue(operation, [&] { launch(stream_.get(), arguments...); });
  }

  Stream& stream_;
  Multiplier& multiplier_;
  const AttentionMemory memory_;
};

}  // namespace

std::unique_ptr<LatentOperations> MakeLatentOperations(Stream& stream, Multiplier& multiplier,
                                                       const AttentionMemory& memory) {
  return std::make_unique<LatentGpu>(stream, multiplier, memory);
}

}  // namespace conclave::kernels::cuda
