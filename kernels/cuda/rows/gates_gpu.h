#pragma once

#include <memory>

#include "kernels/cuda/runtime/stream.h"
#include "kernels/gate_operations.h"

namespace conclave::kernels::cuda {

// `stream` must outlive them.
std::unique_ptr<GateOperations> MakeGateOperations(Stream& stream);

}  // namespace conclave::kernels::cuda
