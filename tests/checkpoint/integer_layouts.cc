#include "tests/checkpoint/integer_layouts.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/arithmetic.h"
#include "base/narrow_float.h"

namespace conclave::checkpoint {
namespace {

// A tensor whose `bits`-wide field i, counted from the low end of element (row, column), is
// field(row, column, i).
template <typename Field>
DraftTensor Fields(const std::string& type, uint64_t rows, uint64_t columns, int bits,
                   Field field) {
  const int element_bits = type == "I32" ? 32 : 16;
  DraftTensor tensor = {type, {rows, columns}, ""};
  for (uint64_t element = 0; element < rows * columns; ++element) {
    uint32_t word = 0;
    for (int i = 0; i < element_bits / bits; ++i) {
      word |= field(element / columns, element % columns, i) << (i * bits);
    }
    tensor.bytes.append(reinterpret_cast<const char*>(&word), element_bits / 8);
  }
  return tensor;
}

// Padding is zero.
uint32_t Code(const Grid& grid, uint64_t n, uint64_t k) {
  return k < grid.columns ? grid.codes[n * grid.columns + k] : 0;
}
uint32_t Zero(const Grid& grid, uint64_t n, uint64_t group) {
  return n < grid.rows && group < grid.groups ? grid.zeros[n * grid.groups + group] : 0;
}
uint32_t Scale(const Grid& grid, uint64_t n, uint64_t group) {
  return group < grid.groups ? grid.scales[n * grid.groups + group] : 0;
}

DraftTensor ScalesByGroup(const Grid& grid) {
  return Fields("F16", grid.groups, grid.rows, 16,
                [&](uint64_t group, uint64_t n, int) { return Scale(grid, n, group); });
}

DraftTensor ScalesByRow(const Grid& grid, uint64_t width) {
  return Fields("F16", grid.rows, width, 16,
                [&](uint64_t n, uint64_t group, int) { return Scale(grid, n, group); });
}

DraftTensor CodesByRow(const Grid& grid) {
  const int per_word = 32 / grid.bits;
  return Fields(
      "I32", grid.rows, DivideRoundingUp(grid.columns, per_word), grid.bits,
      [&](uint64_t n, uint64_t word, int i) { return Code(grid, n, word * per_word + i); });
}

DraftTensor GroupIndex(const Grid& grid) {
  DraftTensor index = Fields("I32", 1, grid.columns, 32,
                             [&](uint64_t, uint64_t k, int) { return grid.group_of[k]; });
  index.shape = {grid.columns};
  return index;
}

DraftTensors AwqGemm(const Grid& grid) {
  static constexpr std::array kOutput = {0, 2, 4, 6, 1, 3, 5, 7};
  const auto code = [&](uint64_t k, uint64_t word, int i) {
    return Code(grid, 8 * word + kOutput[i], k);
  };
  const auto zero = [&](uint64_t group, uint64_t word, int i) {
    return Zero(grid, 8 * word + kOutput[i], group);
  };
  return {{"qweight", Fields("I32", grid.columns, grid.rows / 8, 4, code)},
          {"qzeros", Fields("I32", grid.groups, grid.rows / 8, 4, zero)},
          {"scales", ScalesByGroup(grid)}};
}

DraftTensors AwqGemv(const Grid& grid) {
  const uint64_t words =
      RoundUp(DivideRoundingUp(grid.groups, 8), std::max<uint64_t>(1, 128 / grid.group_size));
  const auto zero = [&](uint64_t n, uint64_t word, int i) { return Zero(grid, n, 8 * word + i); };
  return {{"qweight", CodesByRow(grid)},
          {"qzeros", Fields("I32", grid.rows, words, 4, zero)},
          {"scales", ScalesByRow(grid, 8 * words)}};
}

DraftTensors Marlin(const Grid& grid) {
  const auto code = [&](uint64_t row, uint64_t column, int m) {
    const uint64_t word = row * 2 * grid.rows + column;
    const uint64_t tile = word / 128 * 4 + word % 4;
    const uint64_t thread = word % 128 / 4;
    return Code(grid, tile % (grid.rows / 16) * 16 + thread / 4 + (m & 2) * 4,
                tile / (grid.rows / 16) * 16 + thread % 4 * 2 + (m & 1) * 8 + m / 4);
  };
  const auto scale = [&](uint64_t group, uint64_t n, int) {
    const uint64_t p = (group * grid.rows + n) % (grid.groups > 1 ? 64 : 32);
    const uint64_t source = group * grid.rows + n - p +
                            (grid.groups > 1 ? p / 8 + p % 8 * 8 : p / 8 * 2 + p % 2 + (p & 6) * 4);
    return Scale(grid, source % grid.rows, source / grid.rows);
  };
  return {{"qweight", Fields("I32", grid.columns / 16, 2 * grid.rows, 4, code)},
          {"scales", Fields("F16", grid.groups, grid.rows, 16, scale)}};
}

DraftTensors Gptq(const Grid& grid) {
  const int per_word = 32 / grid.bits;
  const auto code = [&](uint64_t word, uint64_t n, int i) {
    return Code(grid, n, word * per_word + i);
  };
  const auto zero = [&](uint64_t group, uint64_t word, int i) {
    return std::max(Zero(grid, word * per_word + i, group), 1U) - 1;
  };
  return {{"qweight",
           Fields("I32", DivideRoundingUp(grid.columns, per_word), grid.rows, grid.bits, code)},
          {"qzeros",
           Fields("I32", grid.groups, DivideRoundingUp(grid.rows, per_word), grid.bits, zero)},
          {"scales", ScalesByGroup(grid)},
          {"g_idx", GroupIndex(grid)}};
}

DraftTensors PackedIntegers(const Grid& grid) {
  const int per_word = 32 / grid.bits;
  const auto zero = [&](uint64_t word, uint64_t group, int i) {
    return Zero(grid, word * per_word + i, group);
  };
  return {{"weight_packed", CodesByRow(grid)},
          {"weight_zero_point",
           Fields("I32", DivideRoundingUp(grid.rows, per_word), grid.groups, grid.bits, zero)},
          {"weight_scale", ScalesByRow(grid, grid.groups)},
          {"weight_g_idx", GroupIndex(grid)}};
}

constexpr auto kLayouts = std::to_array<IntegerLayout>({
    {.name = "gemm", .pack = AwqGemm, .row_multiple = 8},
    {.name = "gemv", .pack = AwqGemv},
    {.name = "marlin", .pack = Marlin, .row_multiple = 64, .is_symmetric = true},
    {.name = "gptq", .pack = Gptq, .has_whole_groups = false, .is_shuffled = true},
    {.name = "gptq8", .pack = Gptq, .bits = 8, .has_whole_groups = false, .is_shuffled = true},
    {.name = "gptq symmetric", .pack = Gptq, .row_multiple = 8, .is_symmetric = true},
    {.name = "packed", .pack = PackedIntegers},
    {.name = "packed8", .pack = PackedIntegers, .bits = 8, .is_shuffled = true},
});

}  // namespace

Grid::Grid(const IntegerLayout& layout, uint64_t rows, uint64_t columns, uint64_t group_size,
           std::mt19937& random)
    : bits(layout.bits),
      rows(rows),
      columns(columns),
      group_size(group_size),
      groups(DivideRoundingUp(columns, group_size)) {
  const uint32_t levels = 1 << bits;
  for (uint64_t i = 0; i < rows * columns; ++i) codes.push_back(random() % levels);
  for (uint64_t i = 0; i < rows * groups; ++i) {
    zeros.push_back(layout.is_symmetric ? levels / 2 : 1 + random() % (levels - 1));
    scales.push_back(0x2000 + random() % 0x2000);
  }
  for (uint64_t k = 0; k < columns; ++k) group_of.push_back(k / group_size);
  if (layout.is_shuffled) std::ranges::shuffle(group_of, random);
}

float Grid::Value(uint64_t row, uint64_t column) const {
  const int steps = static_cast<int>(Code(*this, row, column) - Zero(*this, row, group_of[column]));
  return static_cast<float>(steps) * Float16ToFloat(Scale(*this, row, group_of[column]));
}

std::span<const IntegerLayout> IntegerLayouts() { return kLayouts; }

const IntegerLayout& FindLayout(std::string_view name) {
  return *std::ranges::find(kLayouts, name, &IntegerLayout::name);
}

}  // namespace conclave::checkpoint
