// Collectives, step by step as NCCL's ring algorithm takes them.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <vector>

#include "tests/cuda_host/nccl_group.h"

namespace conclave::kernels::cuda_host {

// One ncclAllGather, or one ncclReduceScatter that sums.
struct Collective {
  bool gathers;
  const void* send;
  void* receive;
  size_t count;  // of each rank's part
  ncclDataType_t type;

  const char* name() const { return gathers ? "ncclAllGather" : "ncclReduceScatter"; }
  size_t part_bytes() const { return count * BytesOf(type); }
  // Reports buffers that are too small, or that overlap in any way but NCCL's "in place".
  void Check(int rank, int size) const;
};

// `ring` has every rank once. Each addition rounds to the type.
void RunCollective(Links links, const std::vector<int>& ring, const Collective& collective,
                   bool captured);

}  // namespace conclave::kernels::cuda_host
