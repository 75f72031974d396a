// The device memory of the exchange between GPUs. It can be counted in a build without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/cuda/exchange/exchange_kernels.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::control {
class EngineSettings;
}  // namespace conclave::control

namespace conclave::worker {

using kernels::cuda::kGpuActivationType;

struct NcclExchangeOptions {
  // Keeps results from depending on the ranks and the placement: rows travel unrounded, and outputs
  // return one by one. Otherwise a row's outputs are added up on the way, which sends less.
  bool deterministic = false;
  // A step that would send more than this from one rank in one layer with fixed-size messages
  // exchanges exact counts first, which takes a wait for the device in every layer.
  uint64_t max_padded_bytes = 0;
  // NCCL reaches a rank with another host's name over the network.
  std::string host;
  // For each layer, or for none: whether its experts are block FP8, and so may be sent FP8 rows.
  std::vector<bool> float8_layers;
};

NcclExchangeOptions NcclOptionsOf(const control::EngineSettings& settings);

absl::Status CheckNcclGroupSize(int group_size);

struct NcclBuffers {
  kernels::cuda::DispatchPlan plan;
  std::byte* outgoing = nullptr;  // records, and once they have left, the rows that return
  std::byte* incoming = nullptr;  // records
  std::byte* arrived = nullptr;   // a row for each of those
  std::byte* returns = nullptr;   // on their way back; sums take the place of the arrived rows
  // For one slice.
  int32_t* source_rows = nullptr;
  int32_t* slots = nullptr;
  int32_t* ordinals = nullptr;
  // For each of the rank's own assignments. The exchange fills them.
  int32_t* indices = nullptr;
  float* ones = nullptr;
};

absl::StatusOr<NcclBuffers> TakeNcclBuffers(const ExchangeLimits& limits,
                                            const NcclExchangeOptions& options,
                                            kernels::Arena& memory);

// How much that takes.
uint64_t NcclExchangeBytes(const ExchangeLimits& limits, const NcclExchangeOptions& options);

}  // namespace conclave::worker
