// Chooses which multiplies go to cuBLASLt or CUTLASS. Neither is batch-invariant.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/cublas.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/allocator.h"
#include "kernels/cuda/runtime/stream.h"

namespace conclave::kernels::cuda {

class LibraryMultiplies {
 public:
  // `scratch` is the device's. It takes more memory only for the libraries that were admitted.
  LibraryMultiplies(Stream& stream, LibraryGates& gates, int multiprocessors, Scratch scratch)
      : stream_(stream), gates_(gates), multiprocessors_(multiprocessors), scratch_(scratch) {}

  // Comes before any multiply.
  absl::Status Load(Allocator& allocator);

  // False, with nothing queued, if the job is left to the own kernels.
  absl::StatusOr<bool> Multiply(const MultiplyJob& job);

 private:
  absl::StatusOr<bool> MultiplyDense(const MultiplyJob& job);
  absl::StatusOr<bool> MultiplyGrouped(const MultiplyJob& job);

  Stream& stream_;
  LibraryGates& gates_;
  const int multiprocessors_;
  const Scratch scratch_;
  Scratch staging_;
  Scratch widened_weights_;
  std::unique_ptr<Cublas> cublas_;
};

}  // namespace conclave::kernels::cuda
