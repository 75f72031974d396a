#include "tests/kernels/device_fixture.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/narrow_float.h"
#include "kernels/self_check/random_matrix.h"

namespace conclave::kernels {
namespace {

constexpr size_t kMarginBytes = 256;
constexpr std::byte kPoison{0xFF};

INSTANTIATE_TEST_SUITE_P(, DeviceTest, testing::ValuesIn(DevicesUnderTest()),
                         testing::PrintToStringParamName());

}  // namespace

void DeviceTest::SetUp() {
  if (!GetParam().absence.empty()) GTEST_SKIP() << GetParam().absence;
  Restart(3);
}

void DeviceTest::Restart(int threads) {
  FreeMemory();
  // Only the CPU has threads to change, and a GPU is slow to set up.
  if (device_ == nullptr || device_->kind() == "cpu") device_ = GetParam().make(threads);
}

void DeviceTest::FreeMemory() {
  for (const std::byte* margin : margins_) {
    EXPECT_TRUE(Download(margin, kMarginBytes) == std::vector(kMarginBytes, kPoison))
        << "an operation wrote past the end of its output";
  }
  margins_.clear();
  memory_.clear();
}

std::byte* DeviceTest::Allocate(size_t bytes) {
  memory_.push_back(device_->Allocate(bytes + kMarginBytes, Device::Usage::kFilledAtOnce).value());
  std::byte* memory = memory_.back().get();
  device_->Upload(std::vector(bytes + kMarginBytes, kPoison), memory);
  margins_.push_back(memory + bytes);
  return memory;
}

Rows DeviceTest::AllocateRows(int count, int width) {
  return {Allocate<float>(static_cast<size_t>(count) * width), count, width};
}

Rows DeviceTest::UploadRows(const std::vector<float>& values, int width, Encoding type) {
  const int count = static_cast<int>(values.size()) / width;
  if (type == Encoding::kFloat32) return {Upload(values), count, width};
  std::vector<uint16_t> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), FloatToBfloat16);
  return {Upload(rounded), count, width, type};
}

std::vector<float> DeviceTest::Download(Rows rows) {
  const size_t count = static_cast<size_t>(rows.count) * rows.width;
  if (rows.type == Encoding::kFloat32) return Download(rows.floats(), count);
  std::vector<float> values(count);
  std::ranges::transform(Download(static_cast<const uint16_t*>(rows.data), count), values.begin(),
                         Bfloat16ToFloat);
  return values;
}

Matrix DeviceTest::Pack(const HostMatrix& matrix) {
  return device_->PackMatrix(matrix, Allocate(device_->PackedBytes(matrix.format)));
}

std::vector<float> DeviceTest::Project(const HostMatrix& weight, const std::vector<float>& values) {
  const Rows in = UploadRows(values, weight.format.columns);
  const Projection projection{.weight = Pack(weight),
                              .out = AllocateRows(in.count, weight.format.rows)};
  device_->Project(in, {&projection, 1});
  return Download(projection.out);
}

std::vector<float> DeviceTest::RandomFloats(int count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random_);
  return values;
}

HostMatrix DeviceTest::RandomMatrix(MatrixFormat format) {
  if (format.is_quantized()) return self_check::RandomHostMatrix(format, random_());
  return reference::Encode(format, RandomFloats(format.rows * format.columns));
}

HostMatrix DeviceTest::RandomMatrix(Encoding encoding, int rows, int columns) {
  const Grouping group = kGroupings[groupings_used_++ % std::size(kGroupings)];
  return RandomMatrix(FormatOf(encoding, rows, columns, group));
}

testing::Message Describe(const MatrixFormat& format) {
  return testing::Message() << EncodingName(format.encoding) << ", " << format.columns << " to "
                            << format.rows << ", groups of " << format.group.rows << " by "
                            << format.group.columns;
}

testing::AssertionResult IsNear(std::span<const float> found,
                                const std::vector<reference::Expected>& expected) {
  if (found.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t index = 0; index < found.size(); ++index) {
    const auto [value, tolerance] = expected[index];
    if (found[index] == value || std::fabs(found[index] - value) <= tolerance) continue;
    return testing::AssertionFailure() << "value " << index << " is " << found[index]
                                       << ", not within " << tolerance << " of " << value;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult HasSameBits(std::span<const float> found,
                                     std::span<const float> expected) {
  if (found.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t index = 0; index < found.size(); ++index) {
    if (std::bit_cast<uint32_t>(found[index]) == std::bit_cast<uint32_t>(expected[index])) continue;
    return testing::AssertionFailure()
           << "value " << index << " is " << found[index] << ", not " << expected[index];
  }
  return testing::AssertionSuccess();
}

}  // namespace conclave::kernels
