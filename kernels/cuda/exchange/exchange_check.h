#pragma once

#include <absl/status/status.h>

#include "kernels/cuda/cuda_device.h"

namespace conclave::kernels::cuda {

// The start-up comparison for the exchange's kernels, which need no peer for it: the rank sends
// rows to itself, and they must come back as the host computes. That also loads the kernels, which
// could otherwise have to wait behind a transfer.
absl::Status CheckExchangeKernels(CudaDevice& device);

}  // namespace conclave::kernels::cuda
