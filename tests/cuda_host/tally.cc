#include "tests/cuda_host/tally.h"

namespace conclave::kernels::cuda_host {

Tally& GetTally() {
  static Tally tally;
  return tally;
}

std::chrono::nanoseconds& StreamTime() {
  thread_local std::chrono::nanoseconds time{0};
  return time;
}

}  // namespace conclave::kernels::cuda_host
