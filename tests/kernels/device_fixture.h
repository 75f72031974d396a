// Runs a test on every device, through the Device interface alone. Each test program links its own
// DevicesUnderTest.
#pragma once

#include <array>
#include <functional>
#include <limits>
#include <memory>
#include <ostream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/device.h"
#include "tests/kernels/reference.h"
#include "tests/status_expectations.h"

namespace conclave::kernels {

inline constexpr std::array kEncodings{Encoding::kFloat32, Encoding::kBfloat16, Encoding::kFloat16};
inline constexpr std::array kWeightEncodings{
    Encoding::kFloat32, Encoding::kBfloat16, Encoding::kFloat16, Encoding::kFloat8,
    Encoding::kInt8,    Encoding::kInt4,     Encoding::kTable4};
// What checkpoints have, then groups that fit no panel, strip, chunk or step. Their number is
// prime, so that taking them in turn pairs them with everything.
inline constexpr Grouping kGroupings[] = {{1, 32, ScaleType::kFloat16, true},
                                          {128, 128, ScaleType::kFloat32},
                                          {1, 16, ScaleType::kFloat8},
                                          {1, 128, ScaleType::kBfloat16, true, true},
                                          {1, 32, ScaleType::kExponent},
                                          {1, 1 << 20, ScaleType::kFloat32, true},
                                          {1 << 20, 1 << 20, ScaleType::kBfloat16},
                                          {1, 8, ScaleType::kFloat8, true},
                                          {3, 24, ScaleType::kExponent, true, true},
                                          {40, 8, ScaleType::kFloat16, true},
                                          {1, 200, ScaleType::kFloat32, false, true},
                                          {32, 32, ScaleType::kExponent},
                                          {64, 96, ScaleType::kFloat32}};

// Leaves out whatever of the grouping the encoding has no use for.
constexpr MatrixFormat FormatOf(Encoding encoding, int rows, int columns, Grouping group) {
  if (encoding != Encoding::kInt4 && encoding != Encoding::kInt8) group.has_zero_points = false;
  return {encoding, rows, columns, IsQuantized(encoding) ? group : Grouping{}};
}

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct DeviceFactory {
  std::string name;
  std::function<std::unique_ptr<Device>(int threads)> make;
  // Multiplies round activations and quantized weights to bfloat16, and run on tensor cores.
  bool uses_tensor_cores = false;
  bool batch_invariant = true;
  std::string absence;  // if not empty, why its tests are skipped on this host

  friend std::ostream& operator<<(std::ostream& out, const DeviceFactory& factory) {
    return out << factory.name;
  }
};

std::vector<DeviceFactory> DevicesUnderTest();

class DeviceTest : public testing::TestWithParam<DeviceFactory> {
 public:
  void SetUp() override;
  void TearDown() override { FreeMemory(); }

  Device& device() { return *device_; }
  // Frees all the device's memory, and changes its number of threads.
  void Restart(int threads);

  // Memory that lasts until the next Restart. It is full of NaN in every encoding, as is a margin
  // after it, which must still be so at the end.
  std::byte* Allocate(size_t bytes);

  template <typename Value>
  Value* Allocate(size_t count) {
    return reinterpret_cast<Value*>(Allocate(count * sizeof(Value)));
  }

  template <typename Value>
  Value* Upload(const std::vector<Value>& values) {
    auto* memory = Allocate<Value>(values.size());
    device_->Upload(std::as_bytes(std::span(values)), reinterpret_cast<std::byte*>(memory));
    return memory;
  }

  template <typename Value>
  std::vector<Value> Download(const Value* memory, size_t count) {
    std::vector<Value> values(count);
    device_->Download(reinterpret_cast<const std::byte*>(memory),
                      std::as_writable_bytes(std::span(values)));
    EXPECT_TRUE(IsOk(device_->Synchronize()));
    return values;
  }

  Rows AllocateRows(int count, int width);
  // The type is float32 or bfloat16.
  Rows UploadRows(const std::vector<float>& values, int width, Encoding type = Encoding::kFloat32);
  std::vector<float> Download(Rows rows);
  Matrix Pack(const HostMatrix& matrix);
  // On the device, in float32 rows.
  std::vector<float> Project(const HostMatrix& weight, const std::vector<float>& values);

  std::vector<float> RandomFloats(int count, float deviation = 1);
  HostMatrix RandomMatrix(MatrixFormat format);
  // With the next of kGroupings.
  HostMatrix RandomMatrix(Encoding encoding, int rows, int columns);
  std::mt19937& random() { return random_; }

 private:
  void FreeMemory();

  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
  std::vector<const std::byte*> margins_;
  std::mt19937 random_;
  size_t groupings_used_ = 0;
};

// Row `index` of a row-major table.
inline std::span<const float> RowOf(const std::vector<float>& values, size_t index, size_t width) {
  return std::span(values).subspan(index * width, width);
}

testing::Message Describe(const MatrixFormat& format);

testing::AssertionResult IsNear(std::span<const float> found,
                                const std::vector<reference::Expected>& expected);
testing::AssertionResult HasSameBits(std::span<const float> found, std::span<const float> expected);

}  // namespace conclave::kernels
