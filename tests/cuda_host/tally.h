// What the harness counts, over all the streams of the process.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace conclave::kernels::cuda_host {

struct Tally {
  // The kernels, copies and calls of libraries that have been recorded in graphs.
  std::atomic<uint64_t> graph_nodes = 0;
  // Of the tensor cores, padding included, and of the stand-ins for libraries that have run.
  std::atomic<uint64_t> multiply_adds = 0;
};

Tally& GetTally();

// The time that events record on this thread's stream. It is made up, so that no test depends on
// the machine's load: a piece of work takes 1 µs, and each mma in it 10 ns more.
std::chrono::nanoseconds& StreamTime();

}  // namespace conclave::kernels::cuda_host
