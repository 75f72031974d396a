#include <cublasLt.h>
#include <cuda_bf16.h>

#include "tests/cuda_host/tests/fixture.h"

namespace conclave::kernels::cuda_host {
namespace {

using Floats = std::vector<float>;

// out = alpha * transpose(a) * b + beta * out, in column-major order. A test changes one field.
class CublasTest : public HarnessTest {
 protected:
  Floats Multiply() {
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t product = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatrixLayout_t layouts[3] = {};
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &operation_a,
                                   sizeof(operation_a));
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &promised_workspace, sizeof(promised_workspace));
    cublasLtMatrixLayoutCreate(&layouts[0], CUDA_R_16BF, 3, 2, leading_a);
    cublasLtMatrixLayoutCreate(&layouts[1], CUDA_R_16BF, 3, 2, 3);
    cublasLtMatrixLayoutCreate(&layouts[2], CUDA_R_32F, 2, 2, 2);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    cublasLtMatmulAlgoGetHeuristic(handle, product, layouts[0], layouts[1], layouts[2], layouts[2],
                                   preference, 1, &best, &found);
    EXPECT_EQ(found, 1);
    cublasLtMatmul(handle, product, &alpha, a, layouts[0], b, layouts[1], &beta, out, layouts[2],
                   out, layouts[2], &best.algo, Allocate<char>(256), 256, stream());
    for (cublasLtMatrixLayout_t layout : layouts) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatmulDescDestroy(product);
    cublasLtDestroy(handle);
    return Download(out, 4);
  }

  // The fourth element of each of a's columns is padding.
  const __nv_bfloat16* a = Upload<__nv_bfloat16>({1, 2, 3, 99, 4, 5, 6, 99});
  const __nv_bfloat16* b = Upload<__nv_bfloat16>({1, 0, -1, 2, 1, 0});
  float* out = Allocate<float>(4);
  int32_t operation_a = CUBLAS_OP_T;
  int64_t leading_a = 4;
  uint64_t promised_workspace = 256;
  float alpha = 1;
  float beta = 0;
};

TEST_F(CublasTest, ScalesAndAccumulates) {
  EXPECT_EQ(Multiply(), (Floats{-2, -2, 4, 13}));
  alpha = 2;
  beta = 0.5;
  EXPECT_EQ(Multiply(), (Floats{-5, -5, 10, 32.5}));
}

TEST_F(CublasTest, ReportsBrokenRules) {
  EXPECT_VIOLATION((operation_a = CUBLAS_OP_N, Multiply()), "shapes must agree");
  EXPECT_VIOLATION((leading_a = 2, Multiply()), "leading dimension covers it");
  EXPECT_VIOLATION((leading_a = 6, Multiply()), "matrix A must lie within");
  EXPECT_VIOLATION((out = Allocate<float>(8) + 4, Multiply()), "aligned to 256 bytes");
  EXPECT_VIOLATION((promised_workspace = 512, Multiply()), "workspace must hold");
}

}  // namespace
}  // namespace conclave::kernels::cuda_host
