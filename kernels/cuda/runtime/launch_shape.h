#pragma once

#include <vector_types.h>

#include <cstddef>

namespace conclave::kernels::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  // The size of each block's SharedMemory().
  size_t shared_bytes = 0;

  bool empty() const { return grid.x == 0 || grid.y == 0 || grid.z == 0; }
};

}  // namespace conclave::kernels::cuda
