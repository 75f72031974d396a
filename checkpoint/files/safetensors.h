// Reads the header of one safetensors file, trusting nothing in it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/files/open_file.h"

namespace conclave::checkpoint {

using Shape = std::vector<uint64_t>;

// "[48, 256]"
std::string ShapeText(std::span<const uint64_t> shape);

struct Tensor {
  std::string_view type;  // as safetensors spells it, such as "BF16"; the text is static
  Shape shape;
  uint64_t offset = 0;  // from the start of the file, with no particular alignment
  uint64_t bytes = 0;
  int file = 0;  // set by the TensorStore
};

// Sorted, so that the tensors of one module are neighbours.
using TensorsByName = std::map<std::string, Tensor, std::less<>>;

// How much of a file FindSafetensorsData looks at.
inline constexpr uint64_t kSafetensorsOpeningBytes = 23;

// The offset at which the header ends and the tensors begin. It is within the file.
absl::StatusOr<uint64_t> FindSafetensorsData(const OpenFile& file);

// Bounds a whole checkpoint, whose files may all be links to one with the largest header allowed.
absl::Status CheckTotalHeaderBytes(uint64_t bytes);

// On success each tensor's size agrees with its shape, and together they tile the rest of the file.
absl::StatusOr<TensorsByName> ReadSafetensorsHeader(const OpenFile& file);

// The same, given the header's JSON and the size of the whole file.
absl::StatusOr<TensorsByName> ParseSafetensorsHeader(std::string_view header, uint64_t file_bytes);

}  // namespace conclave::checkpoint
