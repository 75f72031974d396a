// The host harness's version of kernels/cuda/runtime/launch.h.
#pragma once

#include <type_traits>

#include "kernels/cuda/runtime/launch_shape.h"
#include "tests/cuda_host/execution.h"

namespace conclave::kernels::cuda {

// Padding may hold part of a stale pointer, so it is cleared first. GCC 12 clears the wrong bytes
// around an array of more than 64 bytes, so larger arguments are not checked.
template <typename T>
void CheckPointers([[maybe_unused]] T argument) {
#if __has_builtin(__builtin_clear_padding)
  if constexpr (sizeof(T) <= 64) {
    __builtin_clear_padding(&argument);
    cuda_host::CheckArgument(&argument, sizeof(T));
  }
#endif
}

template <typename... Params>
void Launch(void (*kernel)(Params...), LaunchShape shape, cudaStream_t stream,
            std::type_identity_t<Params>... arguments) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "arguments are copied as bytes");
  if (shape.empty()) return;
  (CheckPointers(arguments), ...);
  cuda_host::LaunchGrid(shape, stream, [=] { kernel(arguments...); });
}

}  // namespace conclave::kernels::cuda
