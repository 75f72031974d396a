#include "worker/backend/memory_rules.h"

#include <algorithm>

#include "base/encoding.h"
#include "base/status.h"
#include "kernels/cuda/exchange/nccl_group.h"
#include "worker/exchange/nccl_buffers.h"
#include "worker/host/host.h"

namespace conclave::worker {
namespace {

// For what is allocated out of sight: the context, scratch and the graphs.
constexpr uint64_t kRuntimeReserveBytes = uint64_t{1} << 30;
// Each of NCCL's channels takes 12 MiB for each peer that it reaches by NVLink, and for its ring.
constexpr uint64_t kNcclBytesPerLink = kernels::cuda::kNcclChannels * (uint64_t{12} << 20);
constexpr int kMostNvlinkPeers = 7;

}  // namespace

MemoryRules CpuMemoryRules(int ranks_on_machine) {
  // The machine has other uses for its memory, and a long step holds up every stream. The
  // exchange's buffers grow with use, out of the half that the cache leaves.
  return {.budget_bytes = HostMemoryBytes() / ranks_on_machine,
          .cache_fraction = 0.5,
          .default_step_tokens = [](int /*group_size*/) { return 512; },
          .exchange_bytes = [](const ExchangeLimits& /*limits*/) { return uint64_t{0}; }};
}

absl::StatusOr<MemoryRules> GpuMemoryRules(uint64_t card_bytes,
                                           const control::EngineSettings& settings) {
  if (FindEncoding(settings.cache_type()) == Encoding::kFloat32) {
    return InvalidArgument(
        "a GPU has no float32 path; use --device cpu, or a 16-bit --dtype and --kv-cache-dtype");
  }
  RETURN_IF_ERROR(CheckNcclGroupSize(settings.expert_parallel_size()));

  const auto share =
      static_cast<uint64_t>(settings.gpu_memory_utilization() * static_cast<double>(card_bytes));
  const uint64_t budget = share - std::min(kRuntimeReserveBytes, share / 4);
  const auto exchange_bytes = [budget,
                               options = NcclOptionsOf(settings)](const ExchangeLimits& limits) {
    const uint64_t inside_nccl =
        kNcclBytesPerLink * (std::min(limits.group_size - 1, kMostNvlinkPeers) + 1);
    return NcclExchangeBytes(limits, options) + std::min(inside_nccl, budget / 16);
  };
  // The exchange has room for every rank's rows arriving at one.
  const auto step_tokens = [](int group_size) { return std::clamp(32768 / group_size, 256, 4096); };
  return MemoryRules{.budget_bytes = budget,
                     .card_bytes = card_bytes,
                     .activation_type = kGpuActivationType,
                     .largest_group = kernels::cuda::kMaxGroupSize,
                     .default_step_tokens = step_tokens,
                     .exchange_bytes = exchange_bytes};
}

}  // namespace conclave::worker
