#pragma once

#include <nccl.h>

#include <cstddef>
#include <set>
#include <vector>

#include "tests/cuda_host/nccl_mesh.h"

namespace conclave::kernels::cuda_host {

size_t BytesOf(ncclDataType_t type);

// One ncclSend or ncclRecv, or a step of a collective.
struct Transfer {
  bool sends;
  int peer;
  void* buffer;
  size_t count;
  ncclDataType_t type;
  const char* collective = "";

  size_t bytes() const { return count * BytesOf(type); }
};

struct Links {
  Mesh& mesh;
  const std::set<int>& remote_peers;  // those on other machines
};

// Performs a group on its stream's thread, once every peer in it performs the group's mirror image.
// That is stricter than NCCL, which lets two ranks divide the same transfers into different groups.
// Returns false after an abort.
bool RunGroup(Links links, const std::vector<Transfer>& transfers, bool captured);

}  // namespace conclave::kernels::cuda_host
