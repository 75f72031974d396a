#include <algorithm>

#include "base/status.h"
#include "kernels/cpu/cpu_device.h"
#include "worker/backend/backend.h"
#include "worker/exchange/row_exchange.h"
#include "worker/host/host.h"

namespace conclave::worker {
namespace {

constexpr int kCpuSpareRows = 16;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const LocalRank& local, kernels::Activations activations)
      : device_(kernels::MakeCpuDevice(
            local.threads > 0 ? local.threads : std::max(1, HostCores() / local.count),
            activations)),
        traits_{.memory = CpuMemoryRules(local.count), .spare_rows = kCpuSpareRows} {}

  kernels::Device& device() override { return *device_; }
  const Traits& traits() const override { return traits_; }

  // The CPU is what the other devices are compared with.
  absl::Status Verify(const checkpoint::Checkpoint& /*checkpoint*/,
                      const kernels::SelfCheckShapes& /*shapes*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& setup) override {
    return MakeHostExchange(setup.communicator, setup.placement, setup.limits.max_rows);
  }

  absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& /*queue_work*/) override {
    return Unimplemented("the CPU runs operations at once, and cannot record them");
  }

 private:
  const std::unique_ptr<kernels::Device> device_;
  const Traits traits_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const LocalRank& local,
                                                        const control::EngineSettings& settings) {
  return std::make_unique<CpuBackend>(local, settings.round_activations()
                                                 ? kernels::Activations::kRounded
                                                 : kernels::Activations::kExact);
}

}  // namespace conclave::worker
