// Chooses which multiplies go to cuBLASLt or CUTLASS. Neither is batch-invariant.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/cublas.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/stream.h"

namespace conclave::kernels::cuda {

class LibraryMultiplies {
 public:
  // Enough that slices of the usual shapes have thousands of rows.
  static constexpr size_t kStagingBytes = 64 << 20;

  static bool IsNeeded(const LibraryGates& gates);

  // `scratch` is the device's, and `staging` has kStagingBytes.
  LibraryMultiplies(Stream& stream, LibraryGates& gates, int multiprocessors, Scratch scratch,
                    Scratch staging)
      : stream_(stream),
        gates_(gates),
        multiprocessors_(multiprocessors),
        scratch_(scratch),
        staging_(staging) {}

  // Comes before any multiply.
  absl::Status Load();

  // False, with nothing queued, if the job is left to the own kernels.
  absl::StatusOr<bool> Multiply(const MultiplyJob& job);

 private:
  absl::StatusOr<bool> MultiplyDense(const MultiplyJob& job);
  absl::StatusOr<bool> MultiplyExperts(const MultiplyJob& job);

  Stream& stream_;
  LibraryGates& gates_;
  const int multiprocessors_;
  const Scratch scratch_;
  const Scratch staging_;
  std::unique_ptr<Cublas> cublas_;
};

}  // namespace conclave::kernels::cuda
