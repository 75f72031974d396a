#include "kernels/self_check/probe.h"

#include <algorithm>
#include <numeric>

#include "base/narrow_float.h"
#include "kernels/self_check/random_matrix.h"

namespace conclave::kernels::self_check {

std::vector<float> Probe::CoarseValues(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(RandomBelow(257) - 128) / 128;
  return values;
}

std::vector<float> Probe::FineValues(size_t count, float magnitude) {
  std::uniform_real_distribution<float> uniform(-magnitude, magnitude);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random_);
  return values;
}

Rows Probe::RandomRows(int count, int width) {
  return {Upload(CoarseValues(static_cast<size_t>(count) * width)), count, width};
}

Rows Probe::NarrowRows(const std::vector<float>& values, int width) {
  const int count = static_cast<int>(values.size()) / width;
  if (!device_.TakesActivations(Encoding::kBfloat16)) return {Upload(values), count, width};
  std::vector<uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), FloatToBfloat16);
  return {Upload(narrow), count, width, Encoding::kBfloat16};
}

LatentCache Probe::EmptyCache(LatentRowFormat format, int rows) {
  const int page_rows = std::min(rows, 5);
  std::vector<int32_t> page_table(DivideRoundingUp(rows, page_rows));
  std::iota(page_table.rbegin(), page_table.rend(), 0);
  const size_t bytes = page_table.size() * page_rows * format.bytes();
  return {Upload(std::vector<std::byte>(bytes)), Upload(page_table), format, page_rows};
}

HostMatrix Probe::RandomHostMatrix(MatrixFormat format) {
  return self_check::RandomHostMatrix(format, random_());
}

Matrix Probe::RandomMatrix(MatrixFormat format) {
  HostMatrix matrix = RandomHostMatrix(format);
  if (format.encoding == Encoding::kTable4 && (format.group == kMxfp4 || format.group == kNvfp4)) {
    matrix.table = kFloat4Values;
  }
  if (format.encoding == Encoding::kTable4 && format.group == kNvfp4) {
    for (std::byte& scale : matrix.scales) scale &= std::byte{0x7F};
  }
  return Pack(matrix);
}

Matrix Probe::Pack(const HostMatrix& matrix) {
  std::byte* memory = Allocate(device_.PackedBytes(matrix.format));
  return status_.ok() ? device_.PackMatrix(matrix, memory) : Matrix{};
}

std::byte* Probe::Allocate(size_t bytes) {
  absl::StatusOr<DeviceMemory> memory = device_.Allocate(bytes, Device::Usage::kFilledAtOnce);
  status_.Update(memory.status());
  return memory.ok() ? memory_.emplace_back(*std::move(memory)).get() : nullptr;
}

template <typename Value>
std::vector<Value> Probe::Download(const Value* from, size_t count) {
  std::vector<Value> values(count);
  if (!status_.ok()) return values;
  device_.Download(reinterpret_cast<const std::byte*>(from),
                   std::as_writable_bytes(std::span(values)));
  status_ = device_.Synchronize();
  return values;
}

void Probe::Observe(Rows rows) {
  const size_t count = static_cast<size_t>(rows.count) * rows.width;
  if (rows.type == Encoding::kBfloat16) {
    for (const uint16_t bits : Download(static_cast<const uint16_t*>(rows.data), count)) {
      floats_.push_back(Bfloat16ToFloat(bits));
    }
    return;
  }
  const std::vector<float> values = Download(rows.floats(), count);
  floats_.insert(floats_.end(), values.begin(), values.end());
}

void Probe::Observe(const int32_t* integers, size_t count) {
  const std::vector<int32_t> values = Download(integers, count);
  integers_.insert(integers_.end(), values.begin(), values.end());
}

void Probe::Observe(const TokenScore* scores, size_t count) {
  for (const TokenScore& score : Download(scores, count)) {
    integers_.insert(integers_.end(), {score.token, score.rank});
    floats_.push_back(score.logprob);
  }
}

}  // namespace conclave::kernels::self_check
