// Sends each multiply to a library, the tiled kernel or the streamed one.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/library_multiplies.h"
#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/runtime/allocator.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

class Multiplier {
 public:
  // What it takes from `allocator` lasts as long as that. `gates` must outlive it.
  static absl::StatusOr<std::unique_ptr<Multiplier>> Create(Stream& stream, Allocator& allocator,
                                                            const cudaDeviceProp& card,
                                                            Scratch scratch, LibraryGates& gates);

  // It is one launch unless a library takes it. A failure stays with the stream, under `operation`.
  void Multiply(const char* operation, const MultiplyJob& job);

  // For each of counts.outer rows and counts.inner parts, to(row, part) = table[part] from(row,
  // part). A run of `from` has counts.width values, and one of `to` has `outputs`. The table is in
  // device memory. It is always one launch.
  void MultiplyHeads(Runs from, RunCounts counts, const Matrix* table, int outputs, Runs to);

  // For Epilogue::ticket.
  unsigned* ticket() const { return resources_.tickets; }

 private:
  Multiplier(Stream& stream, LibraryGates& gates, const MultiplyResources& resources)
      : stream_(stream),
        resources_(resources),
        libraries_(stream, gates, resources.multiprocessors, resources.scratch) {}

  Stream& stream_;
  const MultiplyResources resources_;
  LibraryMultiplies libraries_;
};

}  // namespace conclave::kernels::cuda
