// The expert exchange between GPUs.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "kernels/cuda/cuda_device.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/exchange/nccl_buffers.h"

namespace conclave::worker {

// `device` must outlive the exchange, and the setup's communicator its last step. It guards the
// device's waits for as long as it lives, and leaves the stream drained even if a peer has died or
// hung. PrepareNcclEnvironment must have been called.
absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeNcclExchange(const ExchangeSetup& setup,
                                                                 const NcclExchangeOptions& options,
                                                                 kernels::CudaDevice& device);

}  // namespace conclave::worker
