// The CPU's device class, private to this folder. Each group of operations has its own file, whose
// first half Highway compiles once per instruction set and whose second half shares out the work.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/multiply_job.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/device.h"
#include "kernels/gate_operations.h"
#include "kernels/latent_operations.h"
#include "kernels/recurrent_operations.h"

namespace conclave::kernels::cpu {

class CpuDevice final : public Device,
                        public LatentOperations,
                        public RecurrentOperations,
                        public GateOperations {
 public:
  CpuDevice(int threads, Activations activations);
  ~CpuDevice() override;

  // cpu_device.cc
  std::string_view kind() const override { return "cpu"; }
  std::string_view description() const override { return description_; }
  absl::StatusOr<DeviceMemory> Allocate(size_t bytes, Usage usage) override;
  void Upload(std::span<const std::byte> from, std::byte* to) override;
  void Download(const std::byte* from, std::span<std::byte> to) override;
  void CopyBytes(const ByteCopy* copies, int count) override;
  absl::Status Synchronize() override { return absl::OkStatus(); }
  LatentOperations& latent() override { return *this; }
  RecurrentOperations& recurrent() override { return *this; }
  GateOperations& gates() override { return *this; }
  SamplingOperations& sampling() override { return *sampling_; }

  // packing.cc
  size_t PackedBytes(const MatrixFormat& format) const override;
  Matrix PackMatrix(const HostMatrix& from, std::byte* to) override;
  void Embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) override;

  // multiply.cc
  void Project(Rows in, std::span<const Projection> projections) override;
  void ProjectGated(Rows in, const GatedMatrix& weight, Rows out) override;
  void ProjectGatedGroups(Rows in, const GatedMatrix* table, ExpertGroups groups,
                          Rows out) override;
  void ProjectGroups(Rows in, const Matrix* table, ExpertGroups groups, Rows out) override;

  // head_projection.cc
  void ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) override;

  // row_operations.cc
  void GatherRows(Rows in, const int32_t* indices, Rows out) override;
  void RmsNorm(Rows in, Norm norm, Rows out) override;
  void AddRmsNorm(Rows in, Norm norm, Rows out) override;
  void RotaryFactors(const int32_t* positions, const float* inverse_frequencies, float scale,
                     Rows out) override;
  void NormAndRotate(Rows heads, int head_size, Norm norm, Rows factors,
                     RotaryPairing pairing) override;
  void CombineExperts(Rows outputs, const int32_t* slots, Routing routing, float scale,
                      Rows out) override;
  void CopyRuns(Runs from, RunCounts counts, Runs to) override;
  void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) override;

  // cache_writing.cc and attention.cc
  void StoreKeysAndValues(Rows keys, Rows values, SequenceBatch batch,
                          const PagedCache& cache) override;
  void Attend(Rows queries, SequenceBatch batch, const PagedCache& cache, AttentionParams params,
              Rows out) override;

  // latent_rows.cc, latent_attention.cc, compression.cc and entry_selection.cc
  void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) override;
  void EncodeLatents(Rows rows, LatentRowFormat format, std::byte* out) override;
  void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       Rows out) override;
  void Compress(Rows values, Rows gates, SequenceBatch batch,
                const Compressor& compressor) override;
  void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) override;

  // hyper_connections.cc
  void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                   Rows out) override;
  void SumStreams(Rows streams, const float* weights, Rows out) override;
  void WriteStreams(Rows in, Rows returns, Rows streams) override;

  // recurrent/
  void Convolve(Rows in, SequenceBatch batch, const Convolution& convolution, Rows out) override;
  void RunDeltaRule(const DeltaRule& rule, SequenceBatch batch, Rows out) override;
  void LookUpNgrams(const NgramLookup& lookup, SequenceBatch batch, Rows out) override;

  // gates.cc
  void NormAndGate(Rows in, const HeadNorm& norm, Rows out) override;
  void MapValues(Rows rows, ValueMap map) override;
  void GatherChannels(Runs from, RunCounts counts, ChannelSources channels, Runs to) override;
  void AddNgramValues(const NgramGate& gate, Rows streams, Rows added) override;
  void ReadGatedStreams(const GatedStreams& streams, Rows returns, Rows out) override;

  // routing.cc
  void Route(Rows logits, RoutingRule rule, const float* bias, Routing out) override;
  void GroupByExpert(const int32_t* experts, int rows, int per_row, ExpertGroups out) override;

 private:
  // Runs `multiplies_`, which all read `in`, and leaves the list empty.
  void RunMultiplies(Rows in);

  ThreadPool pool_;
  std::unique_ptr<SamplingOperations> sampling_;
  Activations activations_;
  std::string description_;
  std::vector<MultiplyJob> multiplies_;
  std::vector<RoundedBlock> rounded_;
  std::vector<float> staged_heads_;
};

// RotaryFactors for one row, and NormAndRotateTail for one head, which is rotated only if there are
// factors. Both are in row_operations.cc.
void FillRotaryFactors(int position, const float* inverse_frequencies, float scale,
                       std::span<float> factors);
void NormAndRotateHead(float* head, const TailRotation& rotation, std::span<const float> factors);

// Zeroes the rows that belong to no sequence.
inline void ZeroPadding(SequenceBatch batch, Rows rows) {
  int live = 0;
  for (const SequenceRows& sequence : std::span(batch.sequences, batch.count)) {
    live += sequence.row_count;
  }
  std::fill(rows.row(live), rows.row(rows.count), 0.0F);
}

}  // namespace conclave::kernels::cpu
