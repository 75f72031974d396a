// The CUDA device on hosts unlike the emulated one: with other cards, or with libraries that are
// missing or faulty. The linker sends the device's calls to the wrappers here.
#include <cublasLt.h>

#include <cstdlib>
#include <map>
#include <numeric>

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/libraries/cublas.h"
#include "kernels/cuda/libraries/cutlass_multiply.h"
#include "kernels/cuda/libraries/library_experts.h"
#include "kernels/cuda/trial/trial.h"
#include "kernels/self_check/self_check.h"
#include "tests/cuda_host/products.h"
#include "tests/kernels/device_fixture.h"

namespace {

struct Host {
  bool has_old_card = false;
  bool has_cublas = true;
  bool has_algorithms = true;
  int cublas_multiplies = 0;
} host;

decltype(&cublasLtMatmul) real_multiply = nullptr;

template <typename... Params>
constexpr auto CountedMultiply(cublasStatus_t (* /*like*/)(Params...)) {
  return +[](Params... arguments) {
    ++host.cublas_multiplies;
    return real_multiply(arguments...);
  };
}

template <typename... Params>
constexpr auto Unsupported(cublasStatus_t (* /*like*/)(Params...)) {
  return +[](Params... /*arguments*/) { return CUBLAS_STATUS_NOT_SUPPORTED; };
}

}  // namespace

extern "C" {

cudaError_t __real_cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
void* __real_dlopen(const char* file, int mode);
void* __real_dlsym(void* library, const char* name);

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const cudaError_t error = __real_cudaGetDeviceProperties(properties, device);
  if (host.has_old_card) {
    properties->major = 7;
    properties->minor = 5;
  }
  return error;
}

void* __wrap_dlopen(const char* file, int mode) {
  return __real_dlopen(host.has_cublas ? file : "libconclave-absent.so", mode);
}

void* __wrap_dlsym(void* library, const char* name) {
  void* address = __real_dlsym(library, name);
  if (name == std::string_view("cublasLtMatmul")) {
    real_multiply = reinterpret_cast<decltype(real_multiply)>(address);
    return reinterpret_cast<void*>(CountedMultiply(real_multiply));
  }
  if (name == std::string_view("cublasLtMatmulAlgoGetHeuristic") && !host.has_algorithms) {
    return reinterpret_cast<void*>(Unsupported(decltype(&cublasLtMatmulAlgoGetHeuristic){}));
  }
  return address;
}

}  // extern "C"

namespace conclave::kernels {
namespace {

class CudaHostsTest : public DeviceTest {
 protected:
  void TearDown() override {
    DeviceTest::TearDown();
    host = {};
  }

  // The description of a new device, once it has multiplied correctly at every size.
  static std::string DescribeAfterSelfCheck(const CudaOptions& options) {
    host.cublas_multiplies = 0;
    const std::unique_ptr<CudaDevice> gpu = MakeCudaDevice(options).value();
    EXPECT_TRUE(IsOk(CompareWithCpu(*gpu, {.weight_encodings = {Encoding::kBfloat16}})));
    return std::string(gpu->description());
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaHostsTest, testing::Values(DevicesUnderTest().front()),
                         testing::PrintToStringParamName());

TEST_P(CudaHostsTest, AnOldCardIsRefusedByName) {
  host.has_old_card = true;
  EXPECT_TRUE(FailsWith(MakeCudaDevice({}), "Emulated GPU is sm_75, but sm_80"));
}

TEST_P(CudaHostsTest, CublasIsUsedOnlyIfAdmittedAndNeverWhenDeterministic) {
  EXPECT_TRUE(DescribeAfterSelfCheck({.libraries = {Library::kDense}}).ends_with("by cuBLASLt"));
  EXPECT_GT(host.cublas_multiplies, 0);
  EXPECT_FALSE(DescribeAfterSelfCheck({}).ends_with("by cuBLASLt"));
  EXPECT_EQ(host.cublas_multiplies, 0);
  EXPECT_TRUE(DescribeAfterSelfCheck({.deterministic = true, .libraries = {Library::kDense}})
                  .ends_with("deterministic"));
  EXPECT_EQ(host.cublas_multiplies, 0);
}

TEST_P(CudaHostsTest, WithoutAnAlgorithmTheOwnKernelsRun) {
  host.has_algorithms = false;
  DescribeAfterSelfCheck({.libraries = {Library::kDense}});
  EXPECT_EQ(host.cublas_multiplies, 0);
}

TEST_P(CudaHostsTest, CublasTakesAJobInSlicesIfItsStagingIsSmall) {
  constexpr int kRows = 260;
  const MatrixFormat format{Encoding::kBfloat16, 8, 70};
  const Rows in = UploadRows(RandomFloats(kRows * format.columns), format.columns);
  const GatedMatrix weight{Pack(RandomMatrix(format)), Pack(RandomMatrix(format))};
  const auto multiply = [&](size_t staged_rows) {
    const size_t bytes = staged_rows * (128 * sizeof(uint16_t) + 2 * sizeof(float) * format.rows);
    const Rows out = AllocateRows(kRows, format.rows);
    host.cublas_multiplies = 0;
    EXPECT_TRUE(cuda::Cublas::Load()
                    .value()
                    ->Multiply(static_cast<CudaDevice&>(device()).stream(), 4, {},
                               {Allocate(bytes), bytes},
                               {.in = in,
                                .rows = kRows,
                                .projections = {{.weight = weight.up, .out = out}},
                                .gated = true,
                                .gate = weight.gate})
                    .value());
    return Download(out);
  };
  // The stand-in, unlike the real library, sums a row alike in any batch.
  const std::vector<float> whole = multiply(384);
  EXPECT_EQ(host.cublas_multiplies, 2);
  EXPECT_TRUE(HasSameBits(multiply(128), whole));
  EXPECT_EQ(host.cublas_multiplies, 6);
}

class HopperHostsTest : public CudaHostsTest {
 protected:
  static constexpr const char* kCapability = "CONCLAVE_CUDA_HOST_CAPABILITY";
  static constexpr const char* kCublasFault = "CONCLAVE_CUDA_HOST_CUBLAS_FAULT";
  static constexpr const char* kCutlassFault = "CONCLAVE_CUDA_HOST_CUTLASS_FAULT";
  static constexpr const char* kFlashInferFault = "CONCLAVE_CUDA_HOST_FLASHINFER_FAULT";
  static constexpr MatrixFormat kFormat{Encoding::kFloat8, 16, 256, {128, 128}};

  void SetUp() override {
    setenv(kCapability, "90", 1);
    CudaHostsTest::SetUp();
  }

  void TearDown() override {
    for (const char* name : {kCapability, kCublasFault, kCutlassFault, kFlashInferFault})
      unsetenv(name);
    CudaHostsTest::TearDown();
  }

  static void Break(const char* library, cuda_host::Fault fault) {
    setenv(library, std::to_string(static_cast<int>(fault)).c_str(), 1);
  }

  static absl::Status RefusalOf(Library library) {
    absl::Status verdict = TryLibrary(0, library);
    EXPECT_TRUE(absl::IsFailedPrecondition(verdict)) << verdict;
    return verdict;
  }

  cudaStream_t stream() { return static_cast<CudaDevice&>(device()).stream(); }
  cuda::Scratch Scratch(size_t bytes) { return {Allocate(bytes), bytes}; }
};

INSTANTIATE_TEST_SUITE_P(, HopperHostsTest, testing::Values(DevicesUnderTest().front()),
                         testing::PrintToStringParamName());

TEST_P(HopperHostsTest, HoppersLibrariesAreOnlyForSm90) {
  for (const char* capability : {"89", "100"}) {
    setenv(kCapability, capability, 1);
    EXPECT_FALSE(FindTrialGround(0).value().is_hopper);
    EXPECT_TRUE(
        DescribeAfterSelfCheck({.libraries = {Library::kFloat8Dense, Library::kFloat8Experts,
                                              Library::kGqaPrefill, Library::kMlaPrefill}})
            .ends_with(capability));
  }
}

TEST_P(HopperHostsTest, SoundLibrariesPassTheirTrials) {
  for (const LibraryNames& each : kLibraries) {
    EXPECT_TRUE(IsOk(TryLibrary(0, each.library))) << each.key;
  }
}

TEST_P(HopperHostsTest, AWrongOrFailingCublasIsRefused) {
  Break(kCublasFault, cuda_host::Fault::kWrongScales);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kFloat8Dense),
                        "the self-check of Project failed: result 128 is"));
  Break(kCublasFault, cuda_host::Fault::kError);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kFloat8Dense), "cublasLtMatmul failed"));
}

TEST_P(HopperHostsTest, AWrongOrFailingCutlassIsRefused) {
  Break(kCutlassFault, cuda_host::Fault::kWrongScales);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kFloat8Experts),
                        "the self-check of ProjectGroups failed: result"));
  for (const Library library : {Library::kBfloat16Experts, Library::kFourBitExperts}) {
    EXPECT_TRUE(FailsWith(RefusalOf(library), "but the portable kernel's is"));
  }
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kMxfp4Experts), "failed: result"));
  Break(kCutlassFault, cuda_host::Fault::kError);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kFloat8Experts), "CUTLASS cannot multiply"));
}

TEST_P(HopperHostsTest, AWrongOrFailingFlashInferIsRefused) {
  Break(kFlashInferFault, cuda_host::Fault::kWrongScales);
  for (const Library library : {Library::kGqaPrefill, Library::kMlaPrefill}) {
    EXPECT_TRUE(FailsWith(RefusalOf(library), "but the portable kernel's is"));
  }
  for (const Library library : {Library::kGqaDecode, Library::kFloat8GqaDecode}) {
    EXPECT_TRUE(FailsWith(RefusalOf(library), "the self-check of StoreKeysAndValues and Attend"));
  }
  for (const Library library : {Library::kMlaDecode, Library::kFloat8MlaDecode}) {
    EXPECT_TRUE(
        FailsWith(RefusalOf(library), "the self-check of StoreLatents and AttendToLatents"));
  }
  Break(kFlashInferFault, cuda_host::Fault::kError);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kGqaPrefill), "FlashInfer cannot attend"));
}

TEST_P(HopperHostsTest, ALibraryThatIsRightButSlowerIsRefused) {
  Break(kCublasFault, cuda_host::Fault::kSlow);
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kDense), "µs, and the portable kernels"));
}

TEST_P(HopperHostsTest, ACublasThatTookNoPartInTheTrialIsRefused) {
  host.has_algorithms = false;
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kFloat8Dense), "no algorithm"));
  host.has_cublas = false;
  EXPECT_TRUE(FailsWith(RefusalOf(Library::kDense), "cannot load libcublasLt.so.1"));
}

TEST_P(HopperHostsTest, AnotherCardOrCublasIsAnotherGround) {
  const std::string ground = FindTrialGround(0).value().description;
  host.has_cublas = false;
  EXPECT_NE(FindTrialGround(0).value().description, ground);
  host.has_cublas = true;
  setenv(kCapability, "89", 1);
  EXPECT_NE(FindTrialGround(0).value().description, ground);
}

TEST_P(HopperHostsTest, CublasTakesAFloat8JobInSlices) {
  constexpr int kRows = 275;
  const Rows in = UploadRows(RandomFloats(kRows * kFormat.columns), kFormat.columns);
  const GatedMatrix weight{Pack(RandomMatrix(kFormat)), Pack(RandomMatrix(kFormat))};
  const auto multiply = [&](size_t staging_bytes, int expected_multiplies) {
    const Rows out = AllocateRows(kRows, kFormat.rows);
    const cuda::MultiplyJob job{.in = in,
                                .rows = kRows,
                                .projections = {{.weight = weight.up, .out = out}},
                                .gated = true,
                                .gate = weight.gate};
    host.cublas_multiplies = 0;
    EXPECT_TRUE(cuda::Cublas::Load()
                    .value()
                    ->Multiply(stream(), 4, {}, Scratch(staging_bytes), job)
                    .value());
    EXPECT_EQ(host.cublas_multiplies, expected_multiplies);
    return Download(out);
  };
  // Each row's codes, scales and products.
  constexpr size_t kOneSlice = 128 * (256 + sizeof(float) * (2 + 2 * 16));
  EXPECT_TRUE(HasSameBits(multiply(kOneSlice, 6), multiply(3 * kOneSlice, 2)));
}

TEST_P(HopperHostsTest, ExpertsGoInRoundsThatCutThroughThem) {
  constexpr int kSlots = 200;
  constexpr int kUsed = 195;
  const Rows in = UploadRows(RandomFloats(kSlots * kFormat.columns), kFormat.columns);
  std::vector<int32_t> source_rows(kSlots);
  std::iota(source_rows.rbegin(), source_rows.rend(), 0);
  // The planner takes 256 experts at a time.
  const std::map<int, int> rows_of{{0, 3}, {1, 61}, {7, 1}, {255, 2}, {256, 127}, {299, 1}};
  std::vector<int32_t> offsets{0};
  for (int expert = 0; expert < 300; ++expert) {
    offsets.push_back(offsets.back() + (rows_of.contains(expert) ? rows_of.at(expert) : 0));
  }
  for (const MatrixFormat format : {kFormat,
                                    {Encoding::kBfloat16, 16, 256},
                                    {Encoding::kInt4, 16, 256, {1, 32}},
                                    {Encoding::kTable4, 16, 256, {1, 32, ScaleType::kExponent}}}) {
    SCOPED_TRACE(Describe(format));
    std::vector<Matrix> table(300);
    std::vector<GatedMatrix> gated_table(300);
    for (const auto& [expert, rows] : rows_of) {
      table[expert] = Pack(RandomMatrix(format));
      gated_table[expert] = {table[0], table[expert], Activation::kSilu, expert == 1 ? 0.5F : 0};
    }
    cuda::MultiplyJob job{
        .in = in,
        .rows = kSlots,
        .groups = {300, Upload(offsets), Upload(source_rows), nullptr, {ExpertFormatOf(format), 6}},
        .table = Upload(table),
        .gated_table = Upload(gated_table)};
    // Returns nothing if the job is declined.
    const auto multiply = [&](size_t row_bytes, size_t product_bytes, size_t weight_bytes) {
      job.projections[0].out = AllocateRows(kSlots, format.rows);
      const cuda::ExpertStaging staging{Scratch(cuda::kCutlassWorkspaceBytes + row_bytes),
                                        Scratch(product_bytes), Scratch(weight_bytes)};
      return cuda::MultiplyExperts(stream(), 4, staging, job).value()
                 ? Download(job.projections[0].out.slice(0, kUsed))
                 : std::vector<float>();
    };
    constexpr size_t kRoomFor64 = 36 << 10;
    constexpr size_t kProductsOf64 = sizeof(float) * 2 * 64 * kFormat.rows;
    constexpr size_t kTwoMatrices = 16 << 10;
    constexpr size_t kPlenty = 256 << 10;
    for (const bool gated : {false, true}) {
      job.gated = gated;
      const std::vector<float> whole = multiply(kPlenty, kPlenty, kPlenty);
      ASSERT_EQ(std::ranges::count_if(whole, [](float value) { return std::isfinite(value); }),
                kUsed * format.rows);
      EXPECT_TRUE(HasSameBits(multiply(kRoomFor64, kPlenty, kPlenty), whole));
      EXPECT_TRUE(HasSameBits(multiply(kPlenty, kPlenty, kTwoMatrices), whole));
      EXPECT_TRUE(HasSameBits(multiply(kPlenty, kProductsOf64, kTwoMatrices), whole));
      EXPECT_TRUE(multiply(kRoomFor64 / 3, kPlenty, kPlenty).empty());
      EXPECT_EQ(multiply(kPlenty, kPlenty, 1 << 10).empty(), BitsPerValue(format.encoding) == 4);
    }
  }
}

}  // namespace
}  // namespace conclave::kernels
