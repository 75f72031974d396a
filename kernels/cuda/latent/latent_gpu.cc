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
  LatentGpu(Stream& stream, Scratch scratch, int multiprocessors)
      : stream_(stream), scratch_(scratch), multiprocessors_(multiprocessors) {}

  void CopyRuns(Runs from, RunCounts counts, Runs to) override {
    Queue("CopyRuns", cuda::CopyRuns, from, counts, to);
  }

  void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) override {
    Queue("NormAndRotateTail", cuda::NormAndRotateTail, heads, rotation, factors);
  }

  void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) override {
    Queue("StoreLatents", cuda::StoreLatents, rows, batch, cache);
  }

  void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       Rows out) override {
    stream_.Fail(CheckOperands(attention.recent.format, kMaxLatentWidth), "AttendToLatents");
    Queue("AttendToLatents", cuda::AttendToLatents, scratch_, multiprocessors_, queries, batch,
          attention, out);
  }

  void Compress(Rows values, Rows gates, SequenceBatch batch,
                const Compressor& compressor) override {
    Queue("Compress", cuda::Compress, values, gates, batch, compressor);
  }

  void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) override {
    stream_.Fail(CheckSearch(search), "SelectEntries");
    Queue("SelectEntries", cuda::SelectEntries, scratch_, multiprocessors_, search, batch, out);
  }

  void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                   Rows out) override {
    Queue("ReadStreams", cuda::ReadStreams, scratch_, streams, connection, returns, out);
  }

  void WriteStreams(Rows in, Rows returns, Rows streams) override {
    Queue("WriteStreams", cuda::WriteStreams, in, returns, streams);
  }

 private:
  void Queue(const char* operation, auto launch, const auto&... arguments) {
    stream_.Queue(operation, [&] { launch(stream_.get(), arguments...); });
  }

  Stream& stream_;
  Scratch scratch_;
  int multiprocessors_;
};

}  // namespace

std::unique_ptr<LatentOperations> MakeLatentOperations(Stream& stream, Scratch scratch,
                                                       int multiprocessors) {
  return std::make_unique<LatentGpu>(stream, scratch, multiprocessors);
}

}  // namespace conclave::kernels::cuda
