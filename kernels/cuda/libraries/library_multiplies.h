// Chooses which multiplies go to cuBLASLt or CUTLASS. Neither is batch-invariant.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/cublas.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/self_check/self_check.h"

namespace conclave::kernels::cuda {

class LibraryMultiplies {
 public:
  // Enough that slices of the usual shapes have thousands of rows.
  static constexpr size_t kStagingBytes = 64 << 20;

  // `scratch` is the device's, and `staging` has kStagingBytes.
  LibraryMultiplies(Stream& stream, const cudaDeviceProp& card, Scratch scratch, Scratch staging);

  // Such as "with cuBLASLt".
  std::string Describe() const;

  // For CudaDevice::AdmitFloat8Library. `device` must send its multiplies here.
  absl::Status AdmitFloat8(Device& device, MultiplyKind kind);

  // False, with nothing queued, if the job is left to the own kernels.
  absl::StatusOr<bool> Multiply(const MultiplyJob& job);

 private:
  absl::Status Compare(Device& device, MultiplyKind kind);
  absl::StatusOr<bool> MultiplyDense(const MultiplyJob& job);
  absl::StatusOr<bool> MultiplyExperts(const MultiplyJob& job);

  Stream& stream_;
  const bool is_hopper_;
  const int multiprocessors_;
  const Scratch scratch_;
  const Scratch staging_;
  const absl::StatusOr<std::unique_ptr<Cublas>> cublas_ = Cublas::Load();
  bool lacks_algorithms_ = false;
  bool takes_float8_dense_ = false;
  bool takes_float8_experts_ = false;
  uint64_t declined_jobs_ = 0;
};

}  // namespace conclave::kernels::cuda
