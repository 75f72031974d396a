// The stand-in for libcublasLt: products of bfloat16 matrices, or of FP8 ones with block scaling,
// summed in float32, and stored in that or in bfloat16.

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/products.h"
#include "tests/cuda_host/stream.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

struct Layout {
  cudaDataType type;
  uint64_t rows;
  uint64_t columns;
  int64_t leading;
  int32_t order = CUBLASLT_ORDER_COL;

  bool row_major() const { return order == CUBLASLT_ORDER_ROW; }
  bool is_float8() const { return type == CUDA_R_8F_E4M3; }
  size_t element_bytes() const { return type == CUDA_R_32F ? 4 : is_float8() ? 1 : 2; }
  size_t Index(size_t row, size_t column) const {
    return row_major() ? row * leading + column : column * leading + row;
  }
  size_t bytes() const { return (Index(rows - 1, columns - 1) + 1) * element_bytes(); }

  Layout Under(int32_t operation) const {
    if (operation == CUBLAS_OP_N) return *this;
    return {type, columns, rows, leading, row_major() ? CUBLASLT_ORDER_COL : CUBLASLT_ORDER_ROW};
  }
};

// Those of op(A), or of the transpose of op(B), whose columns are then the ones summed over.
struct Scales {
  int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  const float* data = nullptr;

  bool by_row() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F; }
  bool by_block() const { return mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F; }

  // The manual's "Scaling factors layouts".
  size_t Index(const Layout& matrix, size_t row, size_t block) const {
    const size_t padded_blocks = (BlocksIn(matrix.columns) + 3) / 4 * 4;
    return by_row() ? block * matrix.rows + row : row / kScaleBlock * padded_blocks + block;
  }
  size_t bytes(const Layout& matrix) const {
    return sizeof(float) * (by_row() ? Index(matrix, 0, BlocksIn(matrix.columns))
                                     : Index(matrix, BlocksIn(matrix.rows) * kScaleBlock, 0));
  }
};

struct Descriptor {
  int32_t operation_a = CUBLAS_OP_N;
  int32_t operation_b = CUBLAS_OP_N;
  std::array<Scales, 2> scales;
};

// The arrays here are for A, B, C and D.
constexpr std::array kNames = {"matrix A", "matrix B", "matrix C", "matrix D"};
using Layouts = std::array<Layout, 4>;

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

// The heuristic's choice relies on everything that it was promised.
struct Algorithm {
  uint64_t workspace_bytes;
  std::array<uint32_t, 4> alignments;
  std::array<uint32_t, 4> stride_alignments;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <typename T, typename Handle>
T& Of(Handle handle) {
  return *reinterpret_cast<T*>(handle);
}

template <typename T, typename Handle>
cublasStatus_t Create(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t Destroy(Handle handle) {
  delete reinterpret_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Set(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) {
    Violation("an attribute has a fixed size: expected {}, found {}", sizeof(T), bytes);
  }
  std::memcpy(&attribute, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

void CheckBlockScaling(const Descriptor& descriptor, const Layouts& layouts) {
  const auto& [of_a, of_b] = descriptor.scales;
  if (!(of_a.by_row() && (of_b.by_row() || of_b.by_block())) &&
      !(of_a.by_block() && of_b.by_row())) {
    Violation("FP8 needs scales by rows on one side, and by rows or blocks on the other");
  }
  for (const Scales& scales : descriptor.scales) {
    if (scales.data == nullptr) Violation("block scaling needs its scales");
    CheckAligned("the scales", scales.data, 16);
  }
  const auto& [a, b, c, d] = layouts;
  if (!a.row_major() || b.row_major()) Violation("FP8 needs A transposed, and B not");
  if (d.rows % 4 != 0 || d.columns % 4 != 0 || a.columns % 16 != 0 || a.leading % 16 != 0 ||
      b.leading % 16 != 0 || c.leading * c.element_bytes() % 16 != 0 ||
      d.leading * d.element_bytes() % 16 != 0) {
    Violation("FP8 needs M and N in fours, and K and the strides in 16 bytes: found {} x {} x {}",
              d.rows, d.columns, a.columns);
  }
}

// The layouts of op(A), op(B), C and D.
Layouts CheckedLayouts(cublasLtMatmulDesc_t descriptor,
                       std::array<cublasLtMatrixLayout_t, 4> handles) {
  const Layouts layouts = {Of<Layout>(handles[0]).Under(Of<Descriptor>(descriptor).operation_a),
                           Of<Layout>(handles[1]).Under(Of<Descriptor>(descriptor).operation_b),
                           Of<Layout>(handles[2]), Of<Layout>(handles[3])};
  const cudaDataType factor_type = layouts[0].is_float8() ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  const cudaDataType out_type = layouts[3].type == CUDA_R_32F ? CUDA_R_32F : CUDA_R_16BF;
  for (size_t i = 0; i < layouts.size(); ++i) {
    const Layout& layout = layouts[i];
    if (layout.type != (i >= 2 ? out_type : factor_type)) {
      Violation("the harness multiplies only bfloat16 or E4M3 into float32 or bfloat16: see {}",
                kNames[i]);
    }
    const int64_t extent = layout.row_major() ? layout.columns : layout.rows;
    if (layout.rows == 0 || layout.columns == 0 || layout.leading < extent) {
      Violation("a matrix is not empty, and its leading dimension covers it: {} is {} x {} with {}",
                kNames[i], layout.rows, layout.columns, layout.leading);
    }
  }
  const auto& [a, b, c, d] = layouts;
  if (a.columns != b.rows || a.rows != d.rows || b.columns != d.columns || c.rows != d.rows ||
      c.columns != d.columns || c.order != d.order) {
    Violation("a product's shapes must agree: {} x {} times {} x {}, plus {} x {}, into {} x {}",
              a.rows, a.columns, b.rows, b.columns, c.rows, c.columns, d.rows, d.columns);
  }
  if (a.is_float8()) {
    CheckBlockScaling(Of<Descriptor>(descriptor), layouts);
  } else if (std::ranges::any_of(Of<Descriptor>(descriptor).scales, &Scales::data)) {
    Violation("bfloat16 products have no scales");
  }
  return layouts;
}

uint32_t StrideAlignment(const Layout& layout) {
  return 1 << std::countr_zero(layout.leading * layout.element_bytes() | 16);
}

Algorithm Choose(const Layouts& layouts, const Preference& preference) {
  Algorithm algorithm{std::min<uint64_t>(preference.workspace_bytes, 4096), preference.alignments};
  std::ranges::transform(layouts, algorithm.stride_alignments.begin(), StrideAlignment);
  return algorithm;
}

// Widens a matrix into row-major order.
std::vector<float> Widen(const Layout& layout, const void* data, Scales scales, Fault fault) {
  if (layout.is_float8()) {
    const bool is_wrong = fault == Fault::kWrongScales && scales.by_block();
    return WidenBlocks(data, layout.rows, layout.columns, layout.leading,
                       [&](size_t row, size_t block) {
                         return scales.data[scales.Index(layout, is_wrong ? 0 : row, block)];
                       });
  }
  std::vector<float> values(layout.rows * layout.columns);
  for (size_t row = 0; row < layout.rows; ++row) {
    for (size_t column = 0; column < layout.columns; ++column) {
      const uint32_t bits = static_cast<const uint16_t*>(data)[layout.Index(row, column)];
      values[row * layout.columns + column] = std::bit_cast<float>(bits << 16);
    }
  }
  return values;
}

struct Product {
  Layouts layouts;
  std::array<const void*, 4> data;
  float alpha;
  float beta;
  std::array<Scales, 2> scales;
  Fault fault = FaultOf("CONCLAVE_CUDA_HOST_CUBLAS_FAULT");

  void Check(const Algorithm& algorithm) const {
    if (layouts[0].is_float8()) {
      CheckAllocated("A's scales", scales[0].data, scales[0].bytes(layouts[0]));
      CheckAllocated("B's scales", scales[1].data, scales[1].bytes(layouts[1].Under(CUBLAS_OP_T)));
    }
    for (size_t i = 0; i < data.size(); ++i) {
      if (i == 2 && beta == 0 && data[i] == nullptr) continue;
      CheckAllocated(kNames[i], data[i], layouts[i].bytes());
      CheckAligned(kNames[i], data[i], algorithm.alignments[i]);
      if (StrideAlignment(layouts[i]) < algorithm.stride_alignments[i]) {
        Violation("an algorithm needs the strides' alignment that it was chosen for: see {}",
                  kNames[i]);
      }
    }
  }

  void operator()() const {
    const auto& [a, b, c, d] = layouts;
    const std::vector<float> rows = Widen(a, data[0], scales[0], fault);
    const std::vector<float> columns = Widen(b.Under(CUBLAS_OP_T), data[1], scales[1], fault);
    const size_t depth = a.columns;
    Account(fault, d.rows * d.columns * depth);
    const bool is_float32 = d.type == CUDA_R_32F;
    for (size_t row = 0; row < d.rows; ++row) {
      for (size_t column = 0; column < d.columns; ++column) {
        float value = alpha * Dot(&rows[row * depth], &columns[column * depth], depth);
        if (beta != 0) value += beta * LoadOutput(data[2], c.Index(row, column), is_float32);
        StoreOutput(const_cast<void*>(data[3]), d.Index(row, column), is_float32, value);
      }
    }
  }
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "success" : "failure";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  CheckNoCapture("cublasLtCreate");
  return Create(handle, 0);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy<int>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return Create(layout, Layout{type, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_ORDER) return Set(Of<Layout>(layout).order, value, bytes);
  Violation("the harness has no layout attribute {}", static_cast<int>(attribute));
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* descriptor,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) {
    Violation("bfloat16 products are computed and scaled in float32");
  }
  return Create(descriptor, Descriptor{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t descriptor) {
  return Destroy<Descriptor>(descriptor);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& descriptor = Of<Descriptor>(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return Set(descriptor.operation_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return Set(descriptor.operation_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_MODE:
      return Set(descriptor.scales[0].mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_MODE:
      return Set(descriptor.scales[1].mode, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
      return Set(descriptor.scales[0].data, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
      return Set(descriptor.scales[1].data, value, bytes);
    default:
      Violation("the harness has no product attribute {}", static_cast<int>(attribute));
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  auto& preference = Of<Preference>(handle);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return Set(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return Set(preference.reduction_schemes, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return Set(preference.alignments[attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
                 value, bytes);
    default:
      Violation("the harness has no preference attribute {}", static_cast<int>(attribute));
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  if (wanted < 1) Violation("the heuristic returns at least one algorithm: {} wanted", wanted);
  const Layouts layouts = CheckedLayouts(descriptor, {a, b, c, d});
  if (layouts[0].is_float8() && !IsHopper()) return CUBLAS_STATUS_NOT_SUPPORTED;
  const Algorithm algorithm = Choose(layouts, Of<Preference>(preference));
  results[0] = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(&results[0].algo, &algorithm, sizeof(algorithm));
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t descriptor,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Product product{CheckedLayouts(descriptor, {a_layout, b_layout, c_layout, d_layout}),
                        {a, b, c, d},
                        *static_cast<const float*>(alpha),
                        *static_cast<const float*>(beta),
                        Of<Descriptor>(descriptor).scales};
  if (product.layouts[0].is_float8() && product.fault == Fault::kError) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  Algorithm algorithm = Choose(product.layouts, {.alignments = {16, 16, 16, 16}});
  if (chosen != nullptr) std::memcpy(&algorithm, chosen, sizeof(algorithm));
  if (algorithm.alignments[0] == 0) Violation("an algorithm must come from the heuristic");
  if (!IsCapturing(stream)) product.Check(algorithm);
  if (workspace_bytes < algorithm.workspace_bytes) {
    Violation("the workspace must hold what the algorithm needs: expected {} bytes, found {}",
              algorithm.workspace_bytes, workspace_bytes);
  }
  if (workspace_bytes > 0) {
    CheckAllocated("the workspace", workspace, workspace_bytes);
    CheckAligned("the workspace", workspace, 256);
  }
  Enqueue(stream, [=] {
    // A graph may outlive its operands.
    product.Check(algorithm);
    std::fill_n(static_cast<unsigned char*>(workspace), algorithm.workspace_bytes, kPoisonByte);
    product();
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace conclave::kernels::cuda_host
