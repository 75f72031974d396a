#pragma once

#include <nccl.h>

#include <cstddef>
#include <vector>

#include "tests/cuda_host/nccl_mesh.h"

namespace conclave::kernels::cuda_host {

// One ncclSend or ncclRecv.
struct Transfer {
  bool sends;
  int peer;
  void* buffer;
  size_t count;
  ncclDataType_t type;

  size_t bytes() const;
};

// Performs a group on its stream's thread, once every peer in it performs the group's mirror image.
// That is stricter than NCCL, which lets two ranks divide the same transfers into different groups.
void RunGroup(Mesh& mesh, const std::vector<Transfer>& transfers, bool captured);

}  // namespace conclave::kernels::cuda_host
