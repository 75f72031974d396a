#include "kernels/cuda/cuda_device.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "base/status.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/fusion.h"
#include "kernels/cuda/latent_gpu.h"
#include "kernels/cuda/multiplier.h"
#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/multiply/weight_layout.h"
#include "kernels/cuda/recurrent/recurrent_gpu.h"
#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/rows/gates_gpu.h"
#include "kernels/cuda/rows/rowwise.h"
#include "kernels/cuda/runtime/allocator.h"
#include "kernels/cuda/runtime/byte_copies.h"
#include "kernels/cuda/runtime/progress_mark.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/cuda/runtime/transfers.h"
#include "kernels/cuda/sampling/sampling_gpu.h"

namespace conclave::kernels {
namespace cuda {
namespace {

// A graph's layers have few rows, so they are short, and a launch for each would be felt.
constexpr int kCapturedLayersPerMark = 8;

class Gpu final : public CudaDevice {
 public:
  explicit Gpu(DeviceWatch* watch) : watch_(watch != nullptr ? *watch : unobserved_) {}

  ~Gpu() override {
    if (stream_ != nullptr) cudaStreamSynchronize(stream_->get());
    watch_.Attach(nullptr);
  }

  absl::Status Start(const cudaDeviceProp& card, const CudaOptions& options) {
    const bool is_hopper = IsHopper(card.major, card.minor);
    for (const Library library : options.libraries) {
      if (!options.deterministic && RunsOn(library, is_hopper)) gates_.Admit(library);
    }
    ASSIGN_OR_RETURN(stream_, Stream::Create(watch_));
    RETURN_IF_ERROR(ShowProgress());
    ASSIGN_OR_RETURN(transfers_, Transfers::Create(*stream_));
    ASSIGN_OR_RETURN(scratch_, allocator_.AllocateScratch(kScratchBytes));
    RETURN_IF_ERROR(AllocateForAttention(card.multiProcessorCount));
    ASSIGN_OR_RETURN(multiplier_, Multiplier::Create(*stream_, allocator_, card, scratch_, gates_));
    fusion_.emplace(*stream_, *multiplier_);
    prefill_.emplace(*stream_, *multiplier_, gates_, attention_memory_);
    ASSIGN_OR_RETURN(const Scratch schedules, allocator_.AllocateScratch(KeptSchedules::kBytes));
    decode_.emplace(*stream_, gates_, attention_memory_, schedules);
    latent_ = MakeLatentOperations(*stream_, *multiplier_, *prefill_, *decode_, attention_memory_);
    recurrent_ = MakeRecurrentOperations(*stream_);
    gate_operations_ = MakeGateOperations(*stream_);
    sampling_ = MakeSamplingOperations(*stream_, scratch_);
    description_ = fmt::format("{}, sm_{}{}", card.name, card.major, card.minor);
    if (options.deterministic) description_ += ", deterministic";
    for (const LibraryNames& each : kLibraries) {
      if (gates_.admits(each.library)) {
        description_ += fmt::format(", {} by {}", each.work, each.maker);
      }
    }
    return absl::OkStatus();
  }

  std::string_view kind() const override { return "cuda"; }
  std::string_view description() const override { return description_; }

  bool TakesActivations(Encoding type) const override {
    return type == Encoding::kFloat32 || type == Encoding::kBfloat16;
  }

  uint64_t library_jobs() const override { return gates_.jobs(); }

  absl::StatusOr<Memory> memory() const override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free_bytes, &total_bytes), "cannot query GPU memory"));
    return Memory{total_bytes, free_bytes + allocator_.empty_slab_bytes()};
  }

  CUstream_st* stream() override { return stream_->get(); }

  absl::StatusOr<std::unique_ptr<CudaGraph>> Capture(
      const std::function<absl::Status()>& queue_work) override {
    return stream_->Capture(queue_work);
  }

  bool capturing() const override { return stream_->capturing(); }

  void EndLeg() override { stream_->EndLeg(); }

  DeviceWatch& watch() override { return watch_; }

  std::function<absl::Status()> SetWatchdog(std::function<absl::Status()> watchdog) override {
    return stream_->SetWatchdog(std::move(watchdog));
  }

  absl::StatusOr<DeviceMemory> Allocate(size_t bytes, Usage /*usage*/) override {
    const DeviceWatch::Call call(watch_);
    absl::StatusOr<std::byte*> memory = allocator_.Allocate(bytes);
    if (!memory.ok() && allocator_.empty_slab_bytes() > 0 && stream_->WaitUntilIdle()) {
      allocator_.ReleaseEmptySlabs();
      memory = allocator_.Allocate(bytes);
    }
    if (!memory.ok()) return memory.status();
    return DeviceMemory(*memory,
                        [this, bytes](std::byte* start) { allocator_.Free(start, bytes); });
  }

  absl::StatusOr<DeviceMemory> ShareHostMemory(std::span<const std::byte> host) override {
    constexpr std::string_view kWhat = "cannot pin host memory for the GPU";
    void* start = const_cast<std::byte*>(host.data());
    RETURN_IF_ERROR(ToStatus(cudaHostRegister(start, host.size(), cudaHostRegisterMapped), kWhat));
    void* address = nullptr;
    const cudaError_t found = cudaHostGetDevicePointer(&address, start, 0);
    if (found != cudaSuccess) cudaHostUnregister(start);
    RETURN_IF_ERROR(ToStatus(found, kWhat));
    return DeviceMemory(static_cast<std::byte*>(address), [this, start](std::byte* /*address*/) {
      stream_->WaitUntilIdle();
      cudaHostUnregister(start);
    });
  }

  void Upload(std::span<const std::byte> from, std::byte* to) override {
    transfers_->Upload(from, to);
  }

  void Download(const std::byte* from, std::span<std::byte> to) override {
    transfers_->Download(from, to);
  }

  void CopyBytes(const ByteCopy* copies, int count) override {
    stream_->QueueCall("CopyBytes", cuda::CopyBytes, copies, count);
  }

  absl::Status Synchronize() override {
    const DeviceWatch::Call call(watch_);
    transfers_->Finish();
    if (stream_->ok()) allocator_.ReleaseEmptySlabs();
    return stream_->TakeStatus();
  }

  Fence PlaceFence() override { return transfers_->PlaceFence(); }

  absl::Status Await(Fence fence) override {
    const DeviceWatch::Call call(watch_);
    transfers_->FinishUpTo(fence);
    return stream_->TakeStatus();
  }

  void EndLayer() override {
    if (++layers_ended_ % kCapturedLayersPerMark != 0 && capturing()) return;
    fusion_->SetProgressMark({mark_.get(), layers_ended_});
  }

  size_t PackedBytes(const MatrixFormat& format) const override {
    return RoundUp(
        format.is_quantized() ? SectionsOf(format).end : PaddedRowBytes(format) * format.rows,
        kDeviceAlignment);
  }

  Matrix PackMatrix(const HostMatrix& from, std::byte* to) override {
    CONCLAVE_CHECK(IsComplete(from));
    if (from.format.is_quantized()) {
      PackCodes(from, [&](auto part, size_t offset) { Upload(part, to + offset); });
    } else {
      transfers_->UploadPadded(from.values, from.format.row_bytes(), PaddedRowBytes(from.format),
                               to);
    }
    return {from.format, to};
  }

  void Embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) override {
    stream_->QueueCall("Embed", cuda::Embed, table, tokens, scale, out);
  }

  void GatherRows(Rows in, const int32_t* indices, Rows out) override {
    stream_->QueueCall("GatherRows", cuda::GatherRows, in, indices, out);
  }

  void RmsNorm(Rows in, Norm norm, Rows out) override { fusion_->RmsNorm({in, norm, out}); }

  void AddRmsNorm(Rows in, Norm norm, Rows out) override {
    fusion_->RmsNorm({in, norm, out, /*accumulates=*/true});
  }

  void Project(Rows in, std::span<const Projection> projections) override {
    while (!projections.empty()) {
      MultiplyJob job{.in = in, .rows = in.count};
      job.projection_count = std::min<int>(std::ssize(projections), kMaxFusedProjections);
      std::copy_n(projections.begin(), job.projection_count, job.projections);
      fusion_->Project(job);
      projections = projections.subspan(job.projection_count);
    }
  }

  void ProjectGated(Rows in, const GatedMatrix& weight, Rows out) override {
    multiplier_->Multiply("ProjectGated", {.in = in,
                                           .rows = in.count,
                                           .projections = {{.weight = weight.up, .out = out}},
                                           .gated = true,
                                           .gate = weight.gate,
                                           .gating = Gating::Of(weight)});
  }

  void RotaryFactors(const int32_t* positions, const float* inverse_frequencies, float scale,
                     Rows out) override {
    stream_->QueueCall("RotaryFactors", cuda::RotaryFactors, positions, inverse_frequencies, scale,
                       out);
  }

  void NormAndRotate(Rows heads, int head_size, Norm norm, Rows factors,
                     RotaryPairing pairing) override {
    stream_->QueueCall("NormAndRotate", cuda::NormAndRotate, heads, head_size, norm, factors,
                       pairing);
  }

  void StoreKeysAndValues(Rows keys, Rows values, SequenceBatch batch,
                          const PagedCache& cache) override {
    RotateAndStore({.keys = keys, .values = values}, batch, cache);
  }

  void RotateAndStore(const GqaInputs& in, SequenceBatch batch, const PagedCache& cache) override {
    fusion_->RotateAndStore({in, batch, cache});
  }

  void Attend(Rows queries, SequenceBatch batch, const PagedCache& cache, AttentionParams params,
              Rows out) override {
    TakenByLibraries taken;
    if (params.sinks == nullptr) {
      taken = {.narrow = decode_->Attend(queries, batch, cache, params, out),
               .row_limit = prefill_->Attend(queries, cache, params, out)};
    }
    stream_->Queue("Attend", [&] {
      stream_->Fail(
          cuda::Attend(stream(), attention_memory_, queries, batch, cache, params, taken, out),
          "Attend");
    });
  }

  LatentOperations& latent() override { return *latent_; }
  RecurrentOperations& recurrent() override { return *recurrent_; }
  GateOperations& gates() override { return *gate_operations_; }

  void Route(Rows logits, RoutingRule rule, const float* bias, Routing out) override {
    fusion_->Route({logits, rule, bias, out});
  }

  void GroupByExpert(const int32_t* experts, int rows, int per_row, ExpertGroups out) override {
    fusion_->GroupByExpert({experts, rows, per_row, out});
  }

  void ProjectGatedGroups(Rows in, const GatedMatrix* table, ExpertGroups groups,
                          Rows out) override {
    multiplier_->Multiply("ProjectGatedGroups", {.in = in,
                                                 .rows = out.count,
                                                 .projections = {{.out = out}},
                                                 .gated = true,
                                                 .groups = groups,
                                                 .gated_table = table});
  }

  void ProjectGroups(Rows in, const Matrix* table, ExpertGroups groups, Rows out) override {
    multiplier_->Multiply("ProjectGroups", {.in = in,
                                            .rows = out.count,
                                            .projections = {{.out = out}},
                                            .groups = groups,
                                            .table = table});
  }

  void CombineExperts(Rows outputs, const int32_t* slots, Routing routing, float scale,
                      Rows out) override {
    fusion_->CombineExperts({outputs, slots, routing, scale, out});
  }

  SamplingOperations& sampling() override { return *sampling_; }

 private:
  absl::Status ShowProgress() {
    void* pinned = nullptr;
    RETURN_IF_ERROR(ToStatus(cudaMallocHost(&pinned, sizeof(uint32_t)), "cannot pin host memory"));
    mark_.reset(static_cast<uint32_t*>(pinned));
    *mark_ = layers_ended_;
    watch_.Attach(mark_.get());
    return absl::OkStatus();
  }

  // It lasts as long as the device.
  absl::Status AllocateForAttention(int multiprocessors) {
    constexpr std::array<uint32_t, AttentionMemory::kTaskCounters> kZeros{};
    ASSIGN_OR_RETURN(const Scratch counters, allocator_.AllocateScratch(sizeof kZeros));
    Upload(std::as_bytes(std::span(kZeros)), counters.data);
    ASSIGN_OR_RETURN(const Scratch parked,
                     allocator_.AllocateScratch(AttentionMemory::ParkedBytes(multiprocessors)));
    attention_memory_ = {scratch_, multiprocessors, reinterpret_cast<float*>(parked.data),
                         reinterpret_cast<uint32_t*>(counters.data)};
    return absl::OkStatus();
  }

  DeviceWatch unobserved_;
  DeviceWatch& watch_;
  Owned<uint32_t*, cudaFreeHost> mark_;
  uint32_t layers_ended_ = 0;
  Allocator allocator_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Transfers> transfers_;
  Scratch scratch_;
  AttentionMemory attention_memory_;
  LibraryGates gates_;
  std::unique_ptr<Multiplier> multiplier_;
  std::optional<LibraryPrefill> prefill_;
  std::optional<LibraryDecode> decode_;
  std::optional<Fusion> fusion_;
  std::unique_ptr<LatentOperations> latent_;
  std::unique_ptr<RecurrentOperations> recurrent_;
  std::unique_ptr<GateOperations> gate_operations_;
  std::unique_ptr<SamplingOperations> sampling_;
  std::string description_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<CudaDevice>> MakeCudaDevice(const CudaOptions& options) {
  ASSIGN_OR_RETURN(const int count, CountCudaDevices());
  if (options.ordinal < 0 || options.ordinal >= count) {
    return InvalidArgument("there is no GPU {}; the last one is {}", options.ordinal, count - 1);
  }
  const std::string what = fmt::format("cannot use GPU {}", options.ordinal);
  cudaDeviceProp card{};
  RETURN_IF_ERROR(cuda::ToStatus(cudaGetDeviceProperties(&card, options.ordinal), what));
  if (card.major < 8) {
    return FailedPrecondition(
        "{}: {} is sm_{}{}, but sm_80 (Ampere) or later is needed; choose other cards "
        "with CUDA_VISIBLE_DEVICES, or pass --device cpu",
        what, card.name, card.major, card.minor);
  }
  RETURN_IF_ERROR(cuda::ToStatus(cudaSetDevice(options.ordinal), what));
  auto gpu = std::make_unique<cuda::Gpu>(options.watch);
  RETURN_IF_ERROR(WithContext(gpu->Start(card, options), what));
  return gpu;
}

}  // namespace conclave::kernels
