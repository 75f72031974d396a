// The device memory of the exchange between GPUs. It can be counted in a build without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/cuda/exchange/exchange_kernels.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::control {
class EngineSettings;
}  // namespace conclave::control

namespace conclave::worker {

struct NcclExchangeOptions {
  // Whether a rank adds up its experts' outputs for a row before it returns them. That sends less,
  // but the result then depends on the placement.
  bool sums_outputs = false;
  // A step that would send more than this from one rank in one layer with fixed-size messages
  // exchanges exact counts first, which takes a wait for the device in every layer.
  uint64_t max_padded_bytes = 0;
  // NCCL reaches a rank with another host's name over the network.
  std::string host;
};

NcclExchangeOptions NcclOptionsOf(const control::EngineSettings& settings);

absl::Status CheckNcclGroupSize(int group_size);

struct NcclBuffers {
  size_t message_stride = 0;
  kernels::cuda::DispatchPlan plan;
  std::byte* outgoing = nullptr;
  std::byte* incoming = nullptr;
  kernels::cuda::Arrivals arrivals;
  float* returns = nullptr;   // on their way to other ranks
  float* returned = nullptr;  // for this rank's rows
  int32_t* returned_slots = nullptr;
  float* ones = nullptr;  // the weights of rows that come back summed
};

absl::StatusOr<NcclBuffers> TakeNcclBuffers(const ExchangeLimits& limits,
                                            const NcclExchangeOptions& options,
                                            kernels::Arena& memory);

// How much that takes.
uint64_t NcclExchangeBytes(const ExchangeLimits& limits, const NcclExchangeOptions& options);

}  // namespace conclave::worker
