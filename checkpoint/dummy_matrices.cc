#include "checkpoint/dummy_matrices.h"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <random>

#include <fmt/core.h>

#include "base/narrow_float.h"

namespace conclave::checkpoint {
namespace {

constexpr size_t kRowStarts = size_t{1} << 20;

// Values are uniform within ± this.
float BoundOf(std::string_view role, const MatrixFormat& format) {
  return std::sqrt(3.0F / static_cast<float>(role == model::kEmbedding ? 1 : format.columns));
}

// What stands for the bound, before its scale.
float LargestCode(Encoding encoding) {
  if (encoding == Encoding::kFloat8) return kLargestFloat8;
  if (encoding == Encoding::kTable4) return kFloat4Values[7];
  return encoding == Encoding::kInt8 ? 127 : 7;
}

// `fraction` is of the bound.
unsigned Encode(Encoding encoding, float bound, float fraction) {
  if (encoding == Encoding::kBfloat16) return FloatToBfloat16(fraction * bound);
  if (encoding == Encoding::kTable4) {
    return std::lrint(std::abs(fraction) * 7) | (fraction < 0 ? 8 : 0);
  }
  const float largest = LargestCode(encoding);
  if (encoding == Encoding::kFloat8) return FloatToFloat8(fraction * largest);
  return std::lrint(fraction * largest + largest + 1);
}

template <typename Scale>
void FillScales(Scale scale, HostMatrix& out) {
  out.scales.resize(out.format.groups() * sizeof(scale));
  for (size_t offset = 0; offset < out.scales.size(); offset += sizeof(scale)) {
    std::memcpy(&out.scales[offset], &scale, sizeof(scale));
  }
}

}  // namespace

MatrixFormat DummyFormat(const QuantizationLabels& labels,
                         const model::ModelTensors::Entry& matrix) {
  const int rows = matrix.spec.rows;
  const int columns = matrix.spec.columns;
  const MatrixFormat floats = {Encoding::kBfloat16, rows, columns};
  if (labels.method.empty() || !matrix.spec.is_usually_quantized) return floats;
  const bool is_mxfp4 = labels.expert_type == "fp4" || labels.method == "mxfp4";
  if (matrix.is_routed() && is_mxfp4) {
    return {Encoding::kTable4, rows, columns, {1, 32, ScaleType::kExponent}};
  }
  if (matrix.spec.kind == model::TensorKind::kHostTable && labels.method != "fp8") return floats;
  Grouping group = {.rows = 1, .columns = columns};
  if (!labels.block.empty()) {
    group = {.rows = labels.block.front(), .columns = labels.block.back()};
  } else if (labels.group_sizes.size() == 1) {
    group.columns = *labels.group_sizes.begin();
  }
  group.columns = RoundUp(group.columns, kCodeRun);
  // Blocks this small come with powers of two, as in DeepSeek V4.1.
  if (labels.method == "fp8" && group.rows == 32) group.scale_type = ScaleType::kExponent;
  if (labels.method == "fp8") return {Encoding::kFloat8, rows, columns, group};

  const int bits = labels.bits.size() == 1 ? *labels.bits.begin() : 0;
  if (bits != 4 && bits != 8) return floats;
  group.scale_type = ScaleType::kBfloat16;
  return {bits == 4 ? Encoding::kInt4 : Encoding::kInt8, rows, columns, group};
}

MappedTable DummyTable(const MatrixFormat& format) {
  const auto zeros = [](size_t size) {
    constexpr size_t kPageBytes = 64 << 10;
    const size_t bytes = RoundUp(size + 1, kPageBytes);
    void* pages = std::memset(std::aligned_alloc(kPageBytes, bytes), 0, bytes);
    return MappedBytes{{static_cast<const std::byte*>(pages),
                        [pages](const std::byte* /*start*/) { std::free(pages); }},
                       0,
                       size};
  };
  return {zeros(format.value_bytes()), zeros(format.bytes() - format.value_bytes())};
}

void DummyMatrices::Prepare(std::string_view role, const MatrixFormat& format) {
  const float bound = BoundOf(role, format);
  const auto [entry, added] = tables_.try_emplace({format.encoding, format.columns, bound});
  if (!added) return;
  std::vector<std::byte>& table = entry->second;
  table.resize(kRowStarts * sizeof(uint16_t) + RoundUp(format.row_bytes(), sizeof(uint16_t)));
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::mt19937 generator(tables_.size());
  for (size_t offset = 0; offset < table.size(); offset += sizeof(uint16_t)) {
    uint16_t word = 0;
    for (int bit = 0; bit < 16; bit += BitsPerValue(format.encoding)) {
      word |= Encode(format.encoding, bound, uniform(generator)) << bit;
    }
    std::memcpy(&table[offset], &word, sizeof(word));
  }
}

void DummyMatrices::Fill(const model::WeightId& id, int first_row, HostMatrix& out) const {
  const MatrixFormat& format = out.format;
  const float bound = BoundOf(id.role, format);
  const std::vector<std::byte>& table = tables_.at({format.encoding, format.columns, bound});
  out.values.resize(format.value_bytes());
  // The same on whichever rank loads it.
  const std::string name = fmt::format("{} {} {}", id.role, id.layer, id.expert);
  std::seed_seq seed(name.begin(), name.end());
  std::minstd_rand generator(seed);
  generator.discard(first_row);
  const size_t row_bytes = format.row_bytes();
  for (int row = 0; row < format.rows; ++row) {
    const size_t start = generator() % kRowStarts * sizeof(uint16_t);
    std::memcpy(&out.values[row * row_bytes], &table[start], row_bytes);
  }

  const float scale = bound / LargestCode(format.encoding);
  // Kernels choose their path by the table, so it is the real one.
  if (format.encoding == Encoding::kTable4) out.table = kFloat4Values;
  if (format.group.scale_type == ScaleType::kExponent) {
    FillScales(static_cast<uint8_t>(127 + std::lrint(std::log2(scale))), out);
  } else if (format.group.scale_type == ScaleType::kBfloat16) {
    FillScales(FloatToBfloat16(scale), out);
  } else {
    FillScales(scale, out);
  }
}

}  // namespace conclave::checkpoint
