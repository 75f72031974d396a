#include "kernels/dry_run.h"

#include "kernels/gate_operations.h"
#include "kernels/latent_operations.h"
#include "kernels/recurrent_operations.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels {
namespace {

// NOLINTBEGIN(readability-named-parameter)
class IdleDevice final : public Device,
                         public LatentOperations,
                         public RecurrentOperations,
                         public GateOperations {
 public:
  std::string_view kind() const override { return "none"; }
  std::string_view description() const override { return "a dry run"; }
  absl::StatusOr<DeviceMemory> Allocate(size_t, Usage) override {
    return absl::FailedPreconditionError("a dry run has no memory");
  }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  size_t PackedBytes(const MatrixFormat& format) const override { return format.bytes(); }
  Matrix PackMatrix(const HostMatrix& from, std::byte* to) override { return {from.format, to}; }
  LatentOperations& latent() override { return *this; }
  RecurrentOperations& recurrent() override { return *this; }
  GateOperations& gates() override { return *this; }
  SamplingOperations& sampling() override { return DrySampling(); }

  void Upload(std::span<const std::byte>, std::byte*) override {}
  void Download(const std::byte*, std::span<std::byte>) override {}
  void CopyBytes(const ByteCopy*, int) override {}
  void Embed(const Matrix&, const int32_t*, float, Rows) override {}
  void GatherRows(Rows, const int32_t*, Rows) override {}
  void RmsNorm(Rows, Norm, Rows) override {}
  void AddRmsNorm(Rows, Norm, Rows) override {}
  void Project(Rows, std::span<const Projection>) override {}
  void ProjectGated(Rows, const GatedMatrix&, Rows) override {}
  void RotaryFactors(const int32_t*, const float*, float, Rows) override {}
  void NormAndRotate(Rows, int, Norm, Rows, RotaryPairing) override {}
  void StoreKeysAndValues(Rows, Rows, SequenceBatch, const PagedCache&) override {}
  void Attend(Rows, SequenceBatch, const PagedCache&, AttentionParams, Rows) override {}
  void Route(Rows, RoutingRule, const float*, Routing) override {}
  void GroupByExpert(const int32_t*, int, int, ExpertGroups) override {}
  void ProjectGatedGroups(Rows, const GatedMatrix*, ExpertGroups, Rows) override {}
  void ProjectGroups(Rows, const Matrix*, ExpertGroups, Rows) override {}
  void CombineExperts(Rows, const int32_t*, Routing, float, Rows) override {}
  void CopyRuns(Runs, RunCounts, Runs) override {}
  void ProjectHeads(Rows, const HeadMatrices&, Rows) override {}
  void NormAndRotateTail(Rows, TailRotation, Rows) override {}
  void StoreLatents(Rows, SequenceBatch, const LatentCache&) override {}
  void AttendToLatents(Rows, SequenceBatch, const LatentAttention&, Rows) override {}
  void Compress(Rows, Rows, SequenceBatch, const Compressor&) override {}
  void SelectEntries(const EntrySearch&, SequenceBatch, int32_t*) override {}
  void ReadStreams(Rows, const HyperConnection&, Rows, Rows) override {}
  void SumStreams(Rows, const float*, Rows) override {}
  void WriteStreams(Rows, Rows, Rows) override {}
  void EncodeLatents(Rows, LatentRowFormat, std::byte*) override {}
  void Convolve(Rows, SequenceBatch, const Convolution&, Rows) override {}
  void RunDeltaRule(const DeltaRule&, SequenceBatch, Rows) override {}
  void LookUpNgrams(const NgramLookup&, SequenceBatch, Rows) override {}
  void NormAndGate(Rows, const HeadNorm&, Rows) override {}
  void MapValues(Rows, ValueMap) override {}
  void GatherChannels(Runs, RunCounts, ChannelSources, Runs) override {}
  void AddNgramValues(const NgramGate&, Rows, Rows) override {}
  void ReadGatedStreams(const GatedStreams&, Rows, Rows) override {}
};
// NOLINTEND(readability-named-parameter)

}  // namespace

Device& DryDevice() {
  static IdleDevice device;
  return device;
}

std::byte* DryAddress() {
  return reinterpret_cast<std::byte*>(kDeviceAlignment);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace conclave::kernels
