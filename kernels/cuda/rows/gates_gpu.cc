#include "kernels/cuda/rows/gates_gpu.h"

#include "kernels/cuda/rows/gates.h"

namespace conclave::kernels::cuda {
namespace {

class GatesGpu final : public GateOperations {
 public:
  explicit GatesGpu(Stream& stream) : stream_(stream) {}

  void NormAndGate(Rows in, const HeadNorm& norm, Rows out) override {
    stream_.QueueCall("NormAndGate", cuda::NormAndGate, in, norm, out);
  }

  void MapValues(Rows rows, ValueMap map) override {
    stream_.QueueCall("MapValues", cuda::MapValues, rows, map);
  }

  void GatherChannels(Runs from, RunCounts counts, ChannelSources channels, Runs to) override {
    stream_.QueueCall("GatherChannels", cuda::GatherChannels, from, counts, channels, to);
  }

  void AddNgramValues(const NgramGate& gate, Rows streams, Rows added) override {
    stream_.QueueCall("AddNgramValues", cuda::AddNgramValues, gate, streams, added);
  }

  void ReadGatedStreams(const GatedStreams& streams, Rows returns, Rows out) override {
    stream_.QueueCall("ReadGatedStreams", cuda::ReadGatedStreams, streams, returns, out);
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<GateOperations> MakeGateOperations(Stream& stream) {
  return std::make_unique<GatesGpu>(stream);
}

}  // namespace conclave::kernels::cuda
