// Chooses which multiplies go to cuBLASLt or CUTLASS. Neither is batch-invariant.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/stream.h"
#include "kernels/self_check.h"

namespace conclave::cuda {

class LibraryMultiplies {
 public:
  // Enough that slices of the usual shapes have thousands of rows.
  static constexpr size_t kStagingBytes = 64 << 20;

  // `scratch` is the device's, and `staging` has kStagingBytes.
  LibraryMultiplies(Stream& stream, const cudaDeviceProp& card, Scratch scratch, Scratch staging);

  // Such as "with cuBLASLt".
  std::string Describe() const;

  // Must hear of every matrix that is packed. A table of experts is on the device, so the host
  // knows their format only if all matrices of their shape have a suitable one.
  void NotePacked(const MatrixFormat& format);

  // For CudaDevice::AdmitFloat8Libraries. `device` must send its multiplies here.
  std::vector<absl::Status> AdmitFloat8(Device& device);

  // False, with nothing queued, if the job is left to the own kernels.
  absl::StatusOr<bool> Multiply(const MultiplyJob& job);

 private:
  struct Float8Path {
    bool admitted = false;
    bool has_declined = false;  // a job of a suitable shape
  };

  absl::Status Admit(Device& device, MultiplyKind kind, Float8Path& path);
  bool SuitsCutlass(const MultiplyJob& job) const;

  Stream& stream_;
  const bool is_hopper_;
  const int multiprocessors_;
  const Scratch scratch_;
  const Scratch staging_;
  const absl::StatusOr<std::unique_ptr<Cublas>> cublas_ = Cublas::Load();
  bool lacks_algorithms_ = false;
  Float8Path dense_;
  Float8Path experts_;
  // By rows and columns.
  std::map<std::pair<int, int>, bool> all_block_float8_;
};

}  // namespace conclave::cuda
