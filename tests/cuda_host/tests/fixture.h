#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>
#include <vector>

#include <gtest/gtest.h>

// Expects `statement` to end the process with a report that matches `rule`.
#define EXPECT_VIOLATION(statement, rule) EXPECT_DEATH(statement, "CUDA rule broken: .*" rule)

namespace conclave::kernels::cuda_host {

class HarnessTest : public testing::Test {
 protected:
  HarnessTest() {
    // Streams have threads, which a plain fork would lose.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    setenv("CONCLAVE_CUDA_HOST_TRACE", "0", 1);
    setenv("CONCLAVE_CUDA_HOST_DEVICES", "3", 1);
    // No test should depend on how soon work starts unasked.
    setenv("CONCLAVE_CUDA_HOST_DELAY_MS", "600000", 1);
    cudaStreamCreate(&stream_);
  }
  void TearDown() override {
    cudaStreamDestroy(stream_);
    for (void* allocation : allocations_) cudaFree(allocation);
  }

  cudaStream_t stream() const { return stream_; }

  template <typename T>
  T* Allocate(size_t count) {
    cudaMalloc(&allocations_.emplace_back(), count * sizeof(T));
    return static_cast<T*>(allocations_.back());
  }

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    T* data = Allocate<T>(values.size());
    cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, stream_);
    return data;
  }

  template <typename T>
  std::vector<T> Download(const T* data, size_t count) {
    std::vector<T> values(count);
    cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDefault, stream_);
    return values;
  }

 private:
  cudaStream_t stream_ = nullptr;
  std::vector<void*> allocations_;
};

// The caller destroys the result.
inline cudaGraphExec_t Capture(cudaStream_t stream, const std::function<void()>& queue_work) {
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
  queue_work();
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream, &graph);
  cudaGraphExec_t executable = nullptr;
  cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  return executable;
}

}  // namespace conclave::kernels::cuda_host
