// Large dense multiplies by cuBLASLt, which is loaded at run time. It picks its algorithm by the
// number of rows, so its results are not batch-invariant.
#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include <absl/status/statusor.h>

#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

class Cublas {
 public:
  static absl::StatusOr<std::unique_ptr<Cublas>> Load();
  // 0 if it cannot be loaded. It needs no CUDA context.
  static size_t InstalledVersion();
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // Whether the job is dense, all in bfloat16 or all IsBlockFloat8, and large enough to repay the
  // extra launches. Only sm_90 has algorithms for the second kind.
  static bool Suits(const MultiplyJob& job);

  // For a job that suits. False, with nothing queued, if cuBLASLt has no algorithm for it.
  // `staging` takes the activations that cannot be read in place, and the products that still need
  // a bias or a gate; a larger job goes through it in slices.
  absl::StatusOr<bool> Multiply(cudaStream_t stream, int multiprocessors, Scratch workspace,
                                Scratch staging, const MultiplyJob& job);

 private:
  struct Functions;
  class Layouts;
  struct Staging;
  // Rows of activations, the weight's encoding, rows and columns, and the output's type.
  using Shape = std::tuple<int, Encoding, int, int, Encoding>;

  explicit Cublas(std::unique_ptr<Functions> functions);

  absl::Status CreateHandles();
  template <typename Value>
  absl::Status Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                   Value value);
  absl::Status UseScales(const Matrix& weight, const Staging& staging);
  cublasLtMatmulDesc_t OperationFor(MatrixFormat weight) const;
  // Null if there is none.
  const cublasLtMatmulAlgo_t* FindAlgorithm(int rows, MatrixFormat weight, Encoding out_type,
                                            size_t workspace_bytes);
  absl::Status MultiplySlice(cudaStream_t stream, Scratch workspace, const Staging& staging,
                             const MultiplyJob& slice);
  // It has no bias.
  absl::Status Project(cudaStream_t stream, Scratch workspace, const void* in,
                       const Projection& projection);

  std::unique_ptr<Functions> functions_;
  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDesc_t bfloat16_operation_ = nullptr;
  cublasLtMatmulDesc_t float8_operation_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
  std::map<Shape, std::optional<cublasLtMatmulAlgo_t>> algorithms_;
};

}  // namespace conclave::kernels::cuda
