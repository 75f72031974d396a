#pragma once

#include <memory>

#include "kernels/cuda/runtime/stream.h"
#include "kernels/recurrent_operations.h"

namespace conclave::kernels::cuda {

// `stream` must outlive them.
std::unique_ptr<RecurrentOperations> MakeRecurrentOperations(Stream& stream);

}  // namespace conclave::kernels::cuda
