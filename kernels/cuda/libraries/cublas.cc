#include "kernels/cuda/libraries/cublas.h"

#include <algorithm>
#include <span>

#include "base/status.h"
#include "kernels/cuda/libraries/cublas_kernels.h"
#include "kernels/cuda/libraries/staged_rows.h"
#include "kernels/cuda/multiply/code_layout.h"
#include "kernels/cuda/runtime/dynamic_library.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {
namespace {

// With few rows, reading the weights is the limit, and the own kernel is a single launch. It keeps
// more of them where the library would need several.
constexpr int kMostRowsForOwnKernel = kTiledRows;
constexpr int kMostRowsAgainstSeveralLaunches = 2 * kTiledRows;
constexpr size_t kSmallestWeightBytes = 64 << 10;
// What its fast kernels need of the input and the output.
constexpr uint32_t kAlignment = 16;
// Block scaling needs a multiple of 4 rows. A larger one means fewer searches for an algorithm, and
// the rows left over still take only one pass of the own kernel.
constexpr int kFloat8RowMultiple = kStreamedRows;

absl::Status Check(cublasStatus_t status, const char* function) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Internal("{} failed with cuBLAS status {}", function, static_cast<int>(status));
}

absl::StatusOr<DynamicLibrary> OpenCublas() {
  static const std::string soname = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  return DynamicLibrary::Open(soname.c_str());
}

std::span<const Projection> ProjectionsOf(const MultiplyJob& job) {
  return std::span(job.projections).first(job.projection_count);
}

bool IsFloat8(const MultiplyJob& job) {
  return job.projections[0].weight.format.encoding == Encoding::kFloat8;
}

bool ReadsInputInPlace(const MultiplyJob& job) {
  return !IsFloat8(job) && job.in.type == Encoding::kBfloat16 && HasAlignedRuns(job.in) &&
         job.in.width % kStepColumns == 0;
}

// Whether its products wait in float32 for a kernel of ours, so that the output is rounded once.
// The library's own bias would be added after the scale.
bool IsFinishedApart(const MultiplyJob& job, const Projection& projection) {
  return job.gated || projection.bias != nullptr;
}

// The library's own output.
Encoding ProductType(const MultiplyJob& job, const Projection& projection) {
  return IsFinishedApart(job, projection) ? Encoding::kFloat32 : projection.out.type;
}

MultiplyJob SliceOf(MultiplyJob job, int first_row, int rows) {
  job.in = job.in.slice(first_row, rows);
  job.rows = rows;
  for (Projection& projection : std::span(job.projections).first(job.projection_count)) {
    projection.out = projection.out.slice(first_row, rows);
  }
  return job;
}

}  // namespace

// Where a slice's operands lie. cuBLASLt wants the scales of FP8 activations as [block][row].
struct Cublas::Staging {
  // A multiple of 128, which keeps the arrays aligned and wastes no part of a tile. It may be zero.
  int slice_rows = 0;
  std::byte* rounded = nullptr;
  float* rounded_scales = nullptr;
  float* products = nullptr;  // [factor][row][output]

  Staging(const MultiplyJob& job, Scratch scratch) {
    const int blocks = IsFloat8(job) ? job.in.width / kScaleBlock : 0;
    const size_t value_bytes = IsFloat8(job) ? 1 : sizeof(uint16_t);
    const size_t rounded_bytes =
        ReadsInputInPlace(job) ? 0 : value_bytes * PaddedColumns(job.in.width);
    size_t row_products = 0;
    for (const Projection& projection : ProjectionsOf(job)) {
      if (!IsFinishedApart(job, projection)) continue;
      row_products = std::max(row_products, size_t{1} * job.factors() * projection.out.width);
    }
    const size_t row_bytes = rounded_bytes + sizeof(float) * (blocks + row_products);
    const size_t rows =
        row_bytes == 0 ? RoundUp(job.rows, 128) : scratch.bytes / row_bytes / 128 * 128;
    slice_rows = static_cast<int>(rows);
    ScratchCutter cutter(scratch);
    rounded = cutter.Take<std::byte>(rows * rounded_bytes);
    rounded_scales = cutter.Take<float>(rows * blocks);
    products = cutter.Take<float>(rows * row_products);
  }
};

struct Cublas::Functions {
  decltype(&cublasLtCreate) create;
  decltype(&cublasLtDestroy) destroy;
  decltype(&cublasLtMatmulDescCreate) create_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation;
  decltype(&cublasLtMatmulPreferenceCreate) create_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference;
  decltype(&cublasLtMatrixLayoutCreate) create_layout;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout;
  decltype(&cublasLtMatmulAlgoGetHeuristic) find_algorithm;
  decltype(&cublasLtMatmul) multiply;

  absl::Status FindIn(const DynamicLibrary& library) {
    RETURN_IF_ERROR(library.Find("cublasLtCreate", create));
    RETURN_IF_ERROR(library.Find("cublasLtDestroy", destroy));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulDescCreate", create_operation));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulDescSetAttribute", set_operation));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulDescDestroy", destroy_operation));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulPreferenceCreate", create_preference));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulPreferenceSetAttribute", set_preference));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulPreferenceDestroy", destroy_preference));
    RETURN_IF_ERROR(library.Find("cublasLtMatrixLayoutCreate", create_layout));
    RETURN_IF_ERROR(library.Find("cublasLtMatrixLayoutDestroy", destroy_layout));
    RETURN_IF_ERROR(library.Find("cublasLtMatmulAlgoGetHeuristic", find_algorithm));
    return library.Find("cublasLtMatmul", multiply);
  }
};

// cuBLAS is column-major, so it sees each matrix transposed: out' = transpose(weight') in'.
class Cublas::Layouts {
 public:
  Layouts(const Functions& functions, int rows, MatrixFormat format, Encoding out_type)
      : functions_(functions) {
    const int columns = PaddedColumns(format.columns);
    const cudaDataType type = format.is_quantized() ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
    Create(weight, type, columns, format.rows);
    Create(in, type, columns, rows);
    Create(out, out_type == Encoding::kFloat32 ? CUDA_R_32F : CUDA_R_16BF, format.rows, rows);
  }
  Layouts(const Layouts&) = delete;
  Layouts& operator=(const Layouts&) = delete;
  ~Layouts() {
    for (cublasLtMatrixLayout_t layout : {weight, in, out}) {
      if (layout != nullptr) functions_.destroy_layout(layout);
    }
  }

  cublasLtMatrixLayout_t weight = nullptr;
  cublasLtMatrixLayout_t in = nullptr;
  cublasLtMatrixLayout_t out = nullptr;
  absl::Status status;

 private:
  void Create(cublasLtMatrixLayout_t& layout, cudaDataType type, int height, int width) {
    status.Update(Check(functions_.create_layout(&layout, type, height, width, height),
                        "cublasLtMatrixLayoutCreate"));
  }

  const Functions& functions_;
};

Cublas::Cublas(std::unique_ptr<Functions> functions) : functions_(std::move(functions)) {}

Cublas::~Cublas() {
  if (preference_ != nullptr) functions_->destroy_preference(preference_);
  for (cublasLtMatmulDesc_t operation : {bfloat16_operation_, float8_operation_}) {
    if (operation != nullptr) functions_->destroy_operation(operation);
  }
  if (handle_ != nullptr) functions_->destroy(handle_);
}

size_t Cublas::InstalledVersion() {
  const absl::StatusOr<DynamicLibrary> library = OpenCublas();
  decltype(&cublasLtGetVersion) version = nullptr;
  return library.ok() && library->Find("cublasLtGetVersion", version).ok() ? version() : 0;
}

absl::StatusOr<std::unique_ptr<Cublas>> Cublas::Load() {
  ASSIGN_OR_RETURN(const DynamicLibrary library, OpenCublas());
  auto functions = std::make_unique<Functions>();
  RETURN_IF_ERROR(functions->FindIn(library));
  std::unique_ptr<Cublas> cublas(new Cublas(std::move(functions)));
  RETURN_IF_ERROR(cublas->CreateHandles());
  return cublas;
}

template <typename Value>
absl::Status Cublas::Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                         Value value) {
  return Check(functions_->set_operation(operation, attribute, &value, sizeof(value)),
               "cublasLtMatmulDescSetAttribute");
}

absl::Status Cublas::CreateHandles() {
  RETURN_IF_ERROR(Check(functions_->create(&handle_), "cublasLtCreate"));
  for (cublasLtMatmulDesc_t* operation : {&bfloat16_operation_, &float8_operation_}) {
    RETURN_IF_ERROR(Check(functions_->create_operation(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
                          "cublasLtMatmulDescCreate"));
    RETURN_IF_ERROR(Set<int32_t>(*operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  }
  RETURN_IF_ERROR(
      Check(functions_->create_preference(&preference_), "cublasLtMatmulPreferenceCreate"));
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    RETURN_IF_ERROR(
        Check(functions_->set_preference(preference_, attribute, &kAlignment, sizeof(kAlignment)),
              "cublasLtMatmulPreferenceSetAttribute"));
  }
  return absl::OkStatus();
}

absl::Status Cublas::UseScales(const Matrix& weight, const Staging& staging) {
  RETURN_IF_ERROR(Set<int32_t>(float8_operation_, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                               CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F));
  RETURN_IF_ERROR(Set<int32_t>(float8_operation_, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                               CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F));
  RETURN_IF_ERROR(Set(float8_operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                      weight.data + SectionsOf(weight.format).padded_block_scales));
  return Set(float8_operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, staging.rounded_scales);
}

cublasLtMatmulDesc_t Cublas::OperationFor(MatrixFormat weight) const {
  return weight.is_quantized() ? float8_operation_ : bfloat16_operation_;
}

bool Cublas::Suits(const MultiplyJob& job) {
  if (job.grouped() || job.parts > 0) return false;
  const bool is_one_launch = ReadsInputInPlace(job) && job.projection_count == 1 &&
                             !IsFinishedApart(job, job.projections[0]);
  if (job.rows <= (is_one_launch ? kMostRowsForOwnKernel : kMostRowsAgainstSeveralLaunches)) {
    return false;
  }
  const auto can_read = [&](const Matrix& weight) {
    return IsFloat8(job) ? IsBlockFloat8(weight.format) && HasAlignedRuns(job.in)
                         : weight.format.encoding == Encoding::kBfloat16;
  };
  if (job.gated && !can_read(job.gate)) return false;
  size_t weight_bytes = 0;
  for (const Projection& projection : ProjectionsOf(job)) {
    if (!can_read(projection.weight) ||
        reinterpret_cast<uintptr_t>(projection.out.data) % kAlignment != 0 ||
        BytesPerValue(projection.out.type) * projection.out.width % kAlignment != 0) {
      return false;
    }
    weight_bytes += projection.weight.format.bytes();
  }
  return weight_bytes >= kSmallestWeightBytes;
}

const cublasLtMatmulAlgo_t* Cublas::FindAlgorithm(int rows, MatrixFormat weight, Encoding out_type,
                                                  size_t workspace_bytes) {
  const auto [entry, is_new] =
      algorithms_.try_emplace({rows, weight.encoding, weight.rows, weight.columns, out_type});
  std::optional<cublasLtMatmulAlgo_t>& algorithm = entry->second;
  if (is_new) {
    const Layouts layouts(*functions_, rows, weight, out_type);
    const uint64_t limit = workspace_bytes;
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    if (layouts.status.ok() &&
        functions_->set_preference(preference_, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &limit,
                                   sizeof(limit)) == CUBLAS_STATUS_SUCCESS &&
        functions_->find_algorithm(handle_, OperationFor(weight), layouts.weight, layouts.in,
                                   layouts.out, layouts.out, preference_, 1, &best,
                                   &found) == CUBLAS_STATUS_SUCCESS &&
        found > 0) {
      algorithm = best.algo;
    }
  }
  return algorithm ? &*algorithm : nullptr;
}

absl::StatusOr<bool> Cublas::Multiply(cudaStream_t stream, int multiprocessors, Scratch workspace,
                                      Scratch staging, const MultiplyJob& job) {
  const Staging staged(job, staging);
  if (staged.slice_rows == 0) return false;
  // The search for an algorithm looks at them too.
  if (IsFloat8(job)) RETURN_IF_ERROR(UseScales(job.projections[0].weight, staged));
  const int end = IsFloat8(job) ? job.rows / kFloat8RowMultiple * kFloat8RowMultiple : job.rows;
  for (int first = 0; first < end; first += staged.slice_rows) {
    for (const Projection& projection : ProjectionsOf(job)) {
      const int rows = std::min(staged.slice_rows, end - first);
      if (FindAlgorithm(rows, projection.weight.format, ProductType(job, projection),
                        workspace.bytes) == nullptr) {
        return false;
      }
    }
  }
  for (int first = 0; first < end; first += staged.slice_rows) {
    RETURN_IF_ERROR(MultiplySlice(stream, workspace, staged,
                                  SliceOf(job, first, std::min(staged.slice_rows, end - first))));
  }
  if (end < job.rows) MultiplyStreamed(stream, multiprocessors, SliceOf(job, end, job.rows - end));
  return true;
}

absl::Status Cublas::MultiplySlice(cudaStream_t stream, Scratch workspace, const Staging& staging,
                                   const MultiplyJob& slice) {
  if (IsFloat8(slice)) {
    StageAsFloat8(stream, {slice.in, slice.rows}, staging.rounded,
                  {staging.rounded_scales, 1, slice.rows});
  } else if (!ReadsInputInPlace(slice)) {
    RoundRows(stream, slice.in, staging.rounded);
  }
  const void* in = ReadsInputInPlace(slice) ? slice.in.data : staging.rounded;
  const auto project = [&](const Projection& projection) {
    if (IsFloat8(slice)) RETURN_IF_ERROR(UseScales(projection.weight, staging));
    return Project(stream, workspace, in, projection);
  };
  for (const Projection& projection : ProjectionsOf(slice)) {
    if (!IsFinishedApart(slice, projection)) {
      RETURN_IF_ERROR(project(projection));
      continue;
    }
    const Rows products{staging.products, slice.factors() * slice.rows, projection.out.width};
    const Rows sums = products.slice(0, slice.rows);
    const Rows gates = slice.gated ? products.slice(slice.rows, slice.rows) : Rows{};
    RETURN_IF_ERROR(project({.weight = projection.weight, .out = sums}));
    if (slice.gated) RETURN_IF_ERROR(project({.weight = slice.gate, .out = gates}));
    FinishProducts(stream, sums.floats(), gates.floats(), slice.gating, projection);
  }
  return absl::OkStatus();
}

absl::Status Cublas::Project(cudaStream_t stream, Scratch workspace, const void* in,
                             const Projection& projection) {
  const Rows out = projection.out;
  const Matrix& weight = projection.weight;
  const Layouts layouts(*functions_, out.count, weight.format, out.type);
  RETURN_IF_ERROR(layouts.status);
  const float kept = projection.accumulate ? 1 : 0;
  return Check(functions_->multiply(
                   handle_, OperationFor(weight.format), &projection.scale, weight.data,
                   layouts.weight, in, layouts.in, &kept, out.data, layouts.out, out.data,
                   layouts.out, FindAlgorithm(out.count, weight.format, out.type, workspace.bytes),
                   workspace.data, workspace.bytes, stream),
               "cublasLtMatmul");
}

}  // namespace conclave::kernels::cuda
