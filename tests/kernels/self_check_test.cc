#include "kernels/self_check/self_check.h"

#include "kernels/cpu/cpu_device.h"
#include "kernels/latent_operations.h"
#include "tests/kernels/device_fixture.h"
#include "tests/kernels/faulty_sampling.h"

namespace conclave::kernels {
namespace {

// The CPU, except that one call of one operation damages what it wrote.
class FaultyDevice final : public Device, public LatentOperations {
 public:
  FaultyDevice(std::string_view operation, int call) : operation_(operation), calls_left_(call) {}

  bool did_damage() const { return calls_left_ < 0; }

  std::string_view kind() const override { return "faulty"; }
  std::string_view description() const override { return "faulty"; }
  absl::StatusOr<DeviceMemory> Allocate(size_t bytes, Usage usage) override {
    if (Strikes("Allocate")) return ResourceExhausted("no memory left");
    return cpu_->Allocate(bytes, usage);
  }
  void Upload(std::span<const std::byte> from, std::byte* to) override { cpu_->Upload(from, to); }
  void Download(const std::byte* from, std::span<std::byte> to) override {
    cpu_->Download(from, to);
  }
  void CopyBytes(const ByteCopy* copies, int count) override {
    if (!Strikes("CopyBytes")) cpu_->CopyBytes(copies, count);
  }
  absl::Status Synchronize() override {
    return Strikes("Synchronize") ? Internal("the card fell off the bus") : cpu_->Synchronize();
  }
  size_t PackedBytes(const MatrixFormat& format) const override {
    return cpu_->PackedBytes(format);
  }
  Matrix PackMatrix(const HostMatrix& from, std::byte* to) override {
    return cpu_->PackMatrix(from, to);
  }

  void Embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) override {
    cpu_->Embed(table, tokens, scale, out);
    Damage("Embed", out);
  }
  void GatherRows(Rows in, const int32_t* indices, Rows out) override {
    if (!Strikes("GatherRows")) cpu_->GatherRows(in, indices, out);
  }
  void RmsNorm(Rows in, Norm norm, Rows out) override {
    cpu_->RmsNorm(in, norm, out);
    if (Strikes("RmsNorm")) out.floats()[0] = kNan;
  }
  void AddRmsNorm(Rows in, Norm norm, Rows out) override {
    Strikes("AddRmsNorm") ? cpu_->RmsNorm(in, norm, out) : cpu_->AddRmsNorm(in, norm, out);
  }
  void Project(Rows in, std::span<const Projection> projections) override {
    cpu_->Project(in, projections);
    Damage("Project", projections.back().out);
  }
  void ProjectGated(Rows in, const GatedMatrix& weight, Rows out) override {
    GatedMatrix used = weight;
    if (Strikes("ProjectGated")) {
      used.activation =
          weight.activation == Activation::kSilu ? Activation::kGeluTanh : Activation::kSilu;
    }
    if (Strikes("Limit")) used.limit = 0;
    cpu_->ProjectGated(in, used, out);
  }
  void RotaryFactors(const int32_t* positions, const float* frequencies, float scale,
                     Rows out) override {
    cpu_->RotaryFactors(positions, frequencies, Strikes("RotaryFactors") ? 1 : scale, out);
  }
  void NormAndRotate(Rows heads, int head_size, Norm norm, Rows factors,
                     RotaryPairing pairing) override {
    cpu_->NormAndRotate(heads, head_size, norm, factors, pairing);
    Damage("NormAndRotate", heads);
  }
  void StoreKeysAndValues(Rows keys, Rows values, SequenceBatch batch,
                          const PagedCache& cache) override {
    cpu_->StoreKeysAndValues(Strikes("StoreKeysAndValues") ? values : keys, values, batch, cache);
  }
  void Attend(Rows queries, SequenceBatch batch, const PagedCache& cache, AttentionParams params,
              Rows out) override {
    if (Strikes("Attend")) params.window = params.window > 0 ? 0 : 200;
    cpu_->Attend(queries, batch, cache, params, out);
  }
  void Route(Rows logits, RoutingRule rule, const float* bias, Routing out) override {
    cpu_->Route(logits, rule, bias, out);
    if (Strikes("Route")) std::swap(out.experts[0], out.experts[1]);
  }
  void GroupByExpert(const int32_t* experts, int rows, int per_row, ExpertGroups out) override {
    cpu_->GroupByExpert(experts, rows, per_row, out);
    if (Strikes("GroupByExpert")) ++out.slots[rows * per_row - 1];
  }
  void ProjectGatedGroups(Rows in, const GatedMatrix* table, ExpertGroups groups,
                          Rows out) override {
    if (Strikes("ProjectGatedGroups")) --groups.offsets[groups.experts];
    cpu_->ProjectGatedGroups(in, table, groups, out);
  }
  void ProjectGroups(Rows in, const Matrix* table, ExpertGroups groups, Rows out) override {
    cpu_->ProjectGroups(in, table, groups, out);
    Damage("ProjectGroups", out);
  }
  void CombineExperts(Rows outputs, const int32_t* slots, Routing routing, float scale,
                      Rows out) override {
    cpu_->CombineExperts(outputs, slots, routing, scale, out);
    Damage("CombineExperts", out);
  }
  SamplingOperations& sampling() override { return sampling_; }

  RecurrentOperations& recurrent() override { return cpu_->recurrent(); }
  GateOperations& gates() override { return cpu_->gates(); }

  LatentOperations& latent() override { return *this; }
  void EncodeLatents(Rows rows, LatentRowFormat format, std::byte* out) override {
    cpu_->latent().EncodeLatents(rows, format, out);
  }
  void SumStreams(Rows streams, const float* weights, Rows out) override {
    cpu_->latent().SumStreams(streams, weights, out);
    Damage("SumStreams", out);
  }
  void CopyRuns(Runs from, RunCounts counts, Runs to) override {
    if (Strikes("CopyRuns")) --counts.width;
    cpu_->latent().CopyRuns(from, counts, to);
  }
  void ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) override {
    cpu_->latent().ProjectHeads(in, matrices, out);
    Damage("ProjectHeads", out);
  }
  void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) override {
    if (Strikes("NormAndRotateTail")) rotation.is_inverse = !rotation.is_inverse;
    cpu_->latent().NormAndRotateTail(heads, rotation, factors);
  }
  void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) override {
    if (!Strikes("StoreLatents")) cpu_->latent().StoreLatents(rows, batch, cache);
  }
  void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       Rows out) override {
    LatentAttention used = attention;
    if (Strikes("AttendToLatents")) used.compressed = {};
    if (Strikes("Sinks")) used.sinks = nullptr;
    cpu_->latent().AttendToLatents(queries, batch, used, out);
  }
  void Compress(Rows values, Rows gates, SequenceBatch batch,
                const Compressor& compressor) override {
    cpu_->latent().Compress(Strikes("Compress") ? gates : values, gates, batch, compressor);
  }
  void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) override {
    cpu_->latent().SelectEntries(search, batch, out);
    if (Strikes("SelectEntries")) ++out[search.count];
  }
  void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                   Rows out) override {
    HyperConnection used = connection;
    if (Strikes("ReadStreams")) --used.iterations;
    cpu_->latent().ReadStreams(streams, used, returns, out);
  }
  void WriteStreams(Rows in, Rows returns, Rows streams) override {
    cpu_->latent().WriteStreams(in, returns, streams);
    Damage("WriteStreams", streams);
  }

 private:
  bool Strikes(std::string_view operation) { return operation == operation_ && calls_left_-- == 0; }

  void Damage(std::string_view operation, Rows out) {
    if (Strikes(operation)) out.row(out.count - 1)[out.width - 1] += 0.25F;
  }

  std::unique_ptr<Device> cpu_ = MakeCpuDevice(1);
  std::string_view operation_;
  int calls_left_;
  FaultySampling sampling_{cpu_->sampling(), [this](auto operation) { return Strikes(operation); }};
};

const SelfCheckShapes kSmallShapes{{Encoding::kBfloat16}, Encoding::kFloat16, {{4, 2, 16, 512}}};

TEST(SelfCheck, NamesAnOperationWhicheverOfItsCallsIsWrong) {
  for (const std::string operation : {"CopyBytes",     "Embed",
                                      "GatherRows",    "RmsNorm",
                                      "AddRmsNorm",    "Project",
                                      "ProjectGated",  "RotaryFactors",
                                      "NormAndRotate", "StoreKeysAndValues",
                                      "Attend",        "Route",
                                      "GroupByExpert", "ProjectGatedGroups",
                                      "ProjectGroups", "CombineExperts",
                                      "Sample",        "Score",
                                      "BeginPass",     "EndPass",
                                      "ZeroWords",     "PatchWords"}) {
    for (int call = 0;; ++call) {
      FaultyDevice device(operation, call);
      const absl::Status status = CompareWithCpu(device, kSmallShapes);
      if (!device.did_damage()) {
        EXPECT_GT(call, 0) << operation << " is never run";
        EXPECT_TRUE(IsOk(status));
        break;
      }
      EXPECT_TRUE(FailsWith(status, " " + operation + " ")) << "call " << call;
    }
  }
}

TEST(SelfCheck, NamesAWrongLatentOperation) {
  for (const Encoding cache : {Encoding::kBfloat16, Encoding::kFloat8}) {
    const SelfCheckShapes shapes{.cache_encoding = cache,
                                 .latent_attention = {{4, 32, 8, 32, 16, true, 4, 2, 3, 16, 5}},
                                 .streams = 4};
    for (const std::string operation :
         {"CopyRuns", "ProjectHeads", "NormAndRotateTail", "StoreLatents", "AttendToLatents",
          "Compress", "SelectEntries", "ReadStreams", "SumStreams", "WriteStreams"}) {
      FaultyDevice device(operation, 0);
      EXPECT_TRUE(FailsWith(CompareWithCpu(device, shapes), " " + operation + " "));
    }
    FaultyDevice without_sinks("Sinks", 0);
    EXPECT_TRUE(FailsWith(CompareWithCpu(without_sinks, shapes), "AttendToLatents"));
    EXPECT_TRUE(IsOk(CompareWithCpu(*MakeCpuDevice(2), shapes)));
  }
}

TEST(SelfCheck, NoticesAnIgnoredLimit) {
  FaultyDevice device("Limit", 1);
  EXPECT_TRUE(FailsWith(CompareWithCpu(device, kSmallShapes), " ProjectGated "));
}

TEST(SelfCheck, SaysWhichKernelAndEncoding) {
  FaultyDevice device("Project", 3);
  EXPECT_TRUE(FailsWith(CompareWithCpu(device, kSmallShapes),
                        "Project (bfloat16 weights, 50 rows, tiled kernel) failed: result"));
}

TEST(SelfCheck, NoticesFaultsWithQuantizedWeights) {
  for (const Encoding encoding :
       {Encoding::kFloat8, Encoding::kInt8, Encoding::kInt4, Encoding::kTable4}) {
    for (const std::string operation : {"Embed", "ProjectGated", "ProjectGatedGroups"}) {
      FaultyDevice device(operation, 0);
      EXPECT_TRUE(FailsWith(CompareWithCpu(device, {{encoding}}),
                            operation + " (" + std::string(EncodingName(encoding))));
    }
  }
}

TEST(SelfCheck, PassesOnTheDevicesOwnErrors) {
  FaultyDevice full("Allocate", 1);
  EXPECT_TRUE(FailsWith(CompareWithCpu(full, kSmallShapes), "no memory left"));
  FaultyDevice broken("Synchronize", 1);
  EXPECT_TRUE(FailsWith(CompareWithCpu(broken, kSmallShapes), "GatherRows failed: the card fell"));
}

}  // namespace
}  // namespace conclave::kernels
