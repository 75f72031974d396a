// The runtime's stand-in: devices, memory, streams, events and graphs.

#include <dlfcn.h>

#include <future>

#include "tests/cuda_host/stream.h"
#include "tests/cuda_host/tests/fixture.h"

namespace conclave::kernels::cuda_host {
namespace {

using Numbers = std::vector<int>;

class RuntimeTest : public HarnessTest {
 protected:
  RuntimeTest() { cudaMallocHost(reinterpret_cast<void**>(&pinned), sizeof(int)); }
  void TearDown() override {
    cudaFreeHost(pinned);
    HarnessTest::TearDown();
  }

  void Copy(int* to, const int* from) {
    cudaMemcpyAsync(to, from, sizeof(int), cudaMemcpyDefault, stream());
  }

  int* pinned = nullptr;
  int* const device = Allocate<int>(1);
};

TEST_F(RuntimeTest, TheEnvironmentSetsDevicesAndMemory) {
  int count = 0;
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaSuccess);
  EXPECT_EQ(count, 3);
  EXPECT_EQ(cudaSetDevice(3), cudaErrorInvalidDevice);
  setenv("CONCLAVE_CUDA_HOST_DEVICES", "0", 1);
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);

  setenv("CONCLAVE_CUDA_HOST_MEMORY_MIB", "1", 1);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  cudaMemGetInfo(&free_bytes, &total_bytes);
  EXPECT_EQ(total_bytes, 1 << 20);
  EXPECT_EQ(free_bytes, total_bytes - sizeof(int));
  void* too_much = nullptr;
  EXPECT_EQ(cudaMalloc(&too_much, free_bytes + 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  unsetenv("CONCLAVE_CUDA_HOST_MEMORY_MIB");
}

TEST_F(RuntimeTest, FreshMemoryIsPoison) {
  EXPECT_EQ(Download(device, 1), Numbers{-1});
  EXPECT_EQ(*pinned, -1);
}

TEST_F(RuntimeTest, PinnedSourcesAreReadLateAndPageableOnesAtOnce) {
  *pinned = 1;
  Copy(device, pinned);
  *pinned = 2;
  EXPECT_EQ(Download(device, 1), Numbers{2});

  int pageable = 3;
  Copy(device, &pageable);
  pageable = 4;
  EXPECT_EQ(Download(device, 1), Numbers{3});
}

TEST_F(RuntimeTest, QueriesMakeProgressOnlyAsFarAsTheyAsk) {
  cudaEvent_t event = nullptr;
  cudaEventCreate(&event);
  cudaMemsetAsync(device, 0, sizeof(int), stream());
  cudaEventRecord(event, stream());
  Copy(pinned, device);
  EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
  while (cudaEventQuery(event) == cudaErrorNotReady) continue;
  EXPECT_EQ(*pinned, -1);
  while (cudaStreamQuery(stream()) == cudaErrorNotReady) continue;
  EXPECT_EQ(*pinned, 0);
  cudaEventDestroy(event);
}

TEST_F(RuntimeTest, WorkStartsUnaskedInTheEnd) {
  setenv("CONCLAVE_CUDA_HOST_DELAY_MS", "1", 1);
  std::promise<void> ran;
  Enqueue(stream(), [&] { ran.set_value(); });
  EXPECT_EQ(ran.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
  cudaStreamSynchronize(stream());
}

TEST_F(RuntimeTest, StreamsAreOrderedOnlyByEvents) {
  cudaStream_t other = nullptr;
  cudaEvent_t event = nullptr;
  cudaStreamCreate(&other);
  cudaEventCreate(&event);
  cudaMemsetAsync(device, 0, sizeof(int), other);
  cudaEventRecord(event, other);
  EXPECT_EQ(Download(device, 1), Numbers{-1});
  EXPECT_VIOLATION(Capture(stream(), [&] { cudaStreamWaitEvent(stream(), event, 0); }), "boundary");
  cudaStreamWaitEvent(stream(), event, 0);
  EXPECT_EQ(Download(device, 1), Numbers{0});
  cudaEventDestroy(event);
  cudaStreamDestroy(other);
}

TEST_F(RuntimeTest, AGraphRunsOnlyWhenLaunched) {
  *pinned = 0;
  cudaGraphExec_t graph = Capture(stream(), [&] { Copy(device, pinned); });
  EXPECT_EQ(Download(device, 1), Numbers{-1});
  for (const int value : {5, 6}) {
    *pinned = value;
    cudaGraphLaunch(graph, stream());
    EXPECT_EQ(Download(device, 1), Numbers{value});
  }
  cudaGraphExecDestroy(graph);
}

TEST_F(RuntimeTest, ReportsWhatACaptureForbids) {
  EXPECT_VIOLATION(Capture(stream(), [&] { cudaStreamSynchronize(stream()); }), "its capture");
  EXPECT_VIOLATION(Capture(stream(), [&] { cudaStreamQuery(stream()); }), "its capture");
  EXPECT_VIOLATION(Capture(stream(), cudaDeviceSynchronize), "called cudaDeviceSynchronize");
  EXPECT_VIOLATION(Capture(stream(), [&] { Allocate<int>(1); }), "called cudaMalloc");
  EXPECT_VIOLATION(Capture(stream(), [&] { cudaFree(device); }), "called cudaFree");
  EXPECT_VIOLATION(Capture(stream(), [&] { Copy(device, Numbers{1}.data()); }), "pageable");
  EXPECT_VIOLATION(Capture(stream(), [&] { Capture(stream(), [] {}); }), "nested");
}

TEST_F(RuntimeTest, ReportsMisusedMemory) {
  const auto read_on_host = [&] {
    // Without protection keys, device memory is not closed after every piece of work.
    for (int attempt = 0; attempt < 10'000; ++attempt) {
      Download(device, 1);
      *pinned = *device;
    }
  };
  EXPECT_VIOLATION(read_on_host(), "host cannot access device memory");
  EXPECT_VIOLATION(cudaMemcpy(device, pinned, 4, cudaMemcpyDeviceToHost), "host to device");
  EXPECT_VIOLATION(cudaMemsetAsync(device, 0, 5, stream()), "within one allocation");
  EXPECT_VIOLATION(Download(device, 2), "source must lie within one allocation");
  EXPECT_VIOLATION(cudaFree(pinned), "matches its allocation");
  EXPECT_VIOLATION((cudaFree(device), Copy(device, pinned)), "destination must lie within");
  EXPECT_VIOLATION((cudaSetDevice(1), Copy(device, pinned)), "stream's device");
}

// This program does not link them, as the product does not.
TEST(StandIns, AreFoundBeforeTheRealLibraries) {
  for (const auto& [name, symbol] :
       {std::pair{"libnccl.so.2", "ncclSend"},
        std::pair{CUDART_VERSION < 13000 ? "libcublasLt.so.12" : "libcublasLt.so.13",
                  "cublasLtMatmul"}}) {
    void* library = dlopen(name, RTLD_NOW);
    ASSERT_NE(library, nullptr) << dlerror();
    Dl_info found{};
    ASSERT_NE(dladdr(dlsym(library, symbol), &found), 0);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "cuda_host/lib/", found.dli_fname);
  }
}

}  // namespace
}  // namespace conclave::kernels::cuda_host
