// The one way to start a kernel. The tests' host harness replaces this header, so kernels that are
// launched through it also run without a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "kernels/cuda/runtime/launch_shape.h"

namespace conclave::kernels::cuda {

// Queues `kernel` on `stream`, unless the grid is empty. A failure is left in cudaGetLastError.
template <typename... Params>
void Launch(void (*kernel)(Params...), LaunchShape shape, cudaStream_t stream,
            std::type_identity_t<Params>... arguments) {
  if (shape.empty()) return;
  const void* entry = reinterpret_cast<const void*>(kernel);
  constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;
  if (shape.shared_bytes > kSharedBytesWithoutOptIn &&
      cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           static_cast<int>(shape.shared_bytes)) != cudaSuccess) {
    return;
  }
  void* addresses[] = {&arguments..., nullptr};
  cudaLaunchKernel(entry, shape.grid, shape.block, addresses, shape.shared_bytes, stream);
}

}  // namespace conclave::kernels::cuda
