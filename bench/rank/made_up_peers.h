// The rest of a group, for a rank that is alone on its card. Nothing travels.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/cuda/cuda_device.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {

// For rank 0 of `size`. Every peer opens each step with the rank's own header.
std::unique_ptr<Communicator> MakeEchoingCommunicator(int size);

struct MadeUpPeers {
  // Each peer has `rows` in every step. With its padding, they must be within the limits.
  int rows = 0;
  ExchangeLimits limits;
  int experts = 0;  // in every layer that has any
  // As in NcclExchangeOptions.
  bool deterministic = false;
  bool sends_float8 = false;

  // The ranks take the experts in turn.
  std::vector<int32_t> Owners() const;
};

// Rank 0's side of a padded exchange between GPUs, with its kernels but without NCCL's. The peers'
// rows are random, the same in every layer, and choose the experts in turn. The rank's own rows get
// back only what its own experts computed. `device` must outlive the exchange.
absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchangeWith(const MadeUpPeers& peers,
                                                                 kernels::CudaDevice& device);

}  // namespace conclave::worker
