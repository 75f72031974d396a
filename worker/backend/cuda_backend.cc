#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/printable.h"
#include "base/status.h"
#include "kernels/block_float8.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/exchange/exchange_check.h"
#include "kernels/self_check/self_check.h"
#include "worker/backend/backend.h"
#include "worker/backend/library_admission.h"
#include "worker/exchange/nccl_exchange.h"

namespace conclave::worker {
namespace {

// Beyond this a step's kernels run long enough to hide their launches.
constexpr int kMaxGraphRows = 256;
constexpr int kGpuSpareRows = 96;

// It goes by all of a layer's experts, so every rank finds the same.
std::vector<bool> LayersThatReadFloat8(const checkpoint::Checkpoint& checkpoint) {
  std::vector<bool> found;
  for (int layer = 0; const model::LayerSpec& spec : checkpoint.model().layers) {
    bool all = spec.moe() != nullptr;
    for (int expert = 0; all && expert < spec.moe()->experts; ++expert) {
      all = kernels::IsBlockFloat8(checkpoint.Format({model::kGate, layer, expert})) &&
            kernels::IsBlockFloat8(checkpoint.Format({model::kUp, layer, expert}));
    }
    found.push_back(all);
    ++layer;
  }
  return found;
}

absl::StatusOr<MemoryRules> RulesOf(const kernels::CudaDevice& device, int ranks_on_card,
                                    const control::EngineSettings& settings) {
  ASSIGN_OR_RETURN(const kernels::CudaDevice::Memory memory, device.memory());
  ASSIGN_OR_RETURN(MemoryRules rules, GpuMemoryRules(memory.total_bytes / ranks_on_card, settings));
  if (rules.budget_bytes > memory.free_bytes) {
    return ResourceExhausted(
        "--gpu-memory-utilization {} gives this rank {}, but only {} of the GPU's {} is free; "
        "lower it, or stop what else is using the GPU",
        settings.gpu_memory_utilization(), PrintableBytes(rules.budget_bytes),
        PrintableBytes(memory.free_bytes), PrintableBytes(memory.total_bytes));
  }
  rules.free_bytes = memory.free_bytes;
  return rules;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<kernels::CudaDevice> device, MemoryRules memory,
              const control::EngineSettings& settings)
      : device_(std::move(device)),
        traits_{.memory = std::move(memory),
                .max_recorded_rows = settings.enforce_eager() ? 0 : kMaxGraphRows,
                .spare_rows = kGpuSpareRows,
                .asynchronous = true},
        exchange_options_(NcclOptionsOf(settings)),
        exchanges_(settings.expert_parallel_size() > 1) {}

  kernels::Device& device() override { return *device_; }
  const Traits& traits() const override { return traits_; }

  absl::Status Verify(const checkpoint::Checkpoint& checkpoint,
                      const kernels::SelfCheckShapes& shapes) override {
    if (const absl::Status status = kernels::CompareWithCpu(*device_, shapes); !status.ok()) {
      if (device_->library_jobs() == 0) return status;
      return {status.code(),
              fmt::format("{}. A library took part; --deterministic uses none", Message(status))};
    }
    exchange_options_.float8_layers = LayersThatReadFloat8(checkpoint);
    return exchanges_ ? kernels::cuda::CheckExchangeKernels(*device_) : absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& setup) override {
    return MakeNcclExchange(setup, exchange_options_, *device_);
  }

  absl::Status WithoutPeers(const std::function<absl::Status()>& work) override {
    std::function<absl::Status()> watchdog = device_->SetWatchdog(nullptr);
    absl::Status outcome = work();
    device_->SetWatchdog(std::move(watchdog));
    return outcome;
  }

  absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& queue_work) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<kernels::CudaGraph> graph, device_->Capture(queue_work));
    return [graph] { graph->Replay(); };
  }

 private:
  const std::unique_ptr<kernels::CudaDevice> device_;
  const Traits traits_;
  NcclExchangeOptions exchange_options_;
  const bool exchanges_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const LocalRank& local,
                                                         const control::EngineSettings& settings,
                                                         const checkpoint::Checkpoint& checkpoint,
                                                         kernels::DeviceWatch& watch) {
  ASSIGN_OR_RETURN(const int cards, kernels::CountCudaDevices());
  const int ordinal = local.index % cards;
  const int ranks_on_card = DivideRoundingUp(local.count - ordinal, cards);
  kernels::CudaOptions options{
      .ordinal = ordinal, .deterministic = settings.deterministic(), .watch = &watch};
  if (!options.deterministic) options.libraries = AdmitLibraries(checkpoint, settings, ordinal);
  ASSIGN_OR_RETURN(std::unique_ptr<kernels::CudaDevice> device, kernels::MakeCudaDevice(options));
  ASSIGN_OR_RETURN(MemoryRules memory, RulesOf(*device, ranks_on_card, settings));
  return std::make_unique<CudaBackend>(std::move(device), std::move(memory), settings);
}

}  // namespace conclave::worker
