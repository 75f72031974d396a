// What the stand-in for NCCL has carried, for all the ranks of this process together.
#pragma once

#include <cstdint>

namespace conclave::kernels::cuda_host {

struct NcclTraffic {
  uint64_t bytes = 0;          // from a rank to another
  uint64_t network_bytes = 0;  // those of them that went to another machine
};

// Since the previous call.
NcclTraffic TakeNcclTraffic();

}  // namespace conclave::kernels::cuda_host
