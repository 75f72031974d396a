// Writers of the packed integer formats, one field at a time.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "tests/checkpoint/draft_checkpoint.h"

namespace conclave::checkpoint {

struct IntegerLayout;

// A random quantized matrix, before it is packed.
struct Grid {
  Grid(const IntegerLayout& layout, uint64_t rows, uint64_t columns, uint64_t group_size,
       std::mt19937& random);

  float Value(uint64_t row, uint64_t column) const;

  int bits;
  uint64_t rows;
  uint64_t columns;
  uint64_t group_size;
  uint64_t groups;
  std::vector<uint32_t> codes;     // [rows, columns]
  std::vector<uint32_t> zeros;     // [rows, groups]
  std::vector<uint32_t> scales;    // likewise, as the bits of a float16
  std::vector<uint32_t> group_of;  // [columns]
};

struct IntegerLayout {
  std::string_view name;
  DraftTensors (*pack)(const Grid&);  // by suffix
  int bits = 4;
  int row_multiple = 1;
  bool has_whole_groups = true;
  bool is_symmetric = false;
  bool is_shuffled = false;
};

// GPTQ is of version 1.
std::span<const IntegerLayout> IntegerLayouts();
const IntegerLayout& FindLayout(std::string_view name);

}  // namespace conclave::checkpoint
