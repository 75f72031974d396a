// Times operations on a GPU as a decode step runs them: many in a row, replayed as one graph.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include <absl/status/statusor.h>
#include <benchmark/benchmark.h>

#include "kernels/cuda/cuda_device.h"

namespace conclave::kernels {

// A device and made-up operands for it.
class GpuWorkbench {
 public:
  explicit GpuWorkbench(CudaDevice& device) : device_(device) {}

  CudaDevice* operator->() { return &device_; }
  std::mt19937& random() { return random_; }

  // Holds a small, normal number in every encoding. Without room on the card, the program ends.
  std::byte* Allocate(size_t bytes);

  template <typename Value>
  Value* Allocate(size_t count) {
    return reinterpret_cast<Value*>(Allocate(count * sizeof(Value)));
  }

  template <typename Value>
  Value* Upload(const std::vector<Value>& values) {
    std::byte* memory = Allocate(values.size() * sizeof(Value));
    device_.Upload(std::as_bytes(std::span(values)), memory);
    return reinterpret_cast<Value*>(memory);
  }

  Rows UniformRows(int count, int width, Encoding type = Encoding::kFloat32);
  Rows RandomRows(int count, int width, float deviation = 1);
  Matrix UniformMatrix(const MatrixFormat& format);

  // Returns the mean seconds of one of the `turns` calls, which is also each iteration's time.
  absl::StatusOr<double> Time(benchmark::State& state, int turns,
                              const std::function<void(int turn)>& queue);
  // The bytes that the driver's copy within the card reads and writes in a second, at its best.
  absl::StatusOr<double> CopyBandwidth(size_t bytes);

 private:
  absl::StatusOr<double> Seconds(const std::function<void()>& queue);

  CudaDevice& device_;
  std::vector<DeviceMemory> memory_;
  std::mt19937 random_;
};

}  // namespace conclave::kernels
