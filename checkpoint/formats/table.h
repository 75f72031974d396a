#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/status.h"
#include "checkpoint/formats/format.h"

namespace conclave::checkpoint {

// One expert's share of a tensor, or all of a tensor that has no experts, as rows and columns.
// Rows run along the matrix's outputs, whichever way the tensor is stored.
struct Table {
  const Tensor* tensor = nullptr;
  uint64_t offset = 0;  // in bytes, within the tensor
  uint64_t rows = 0;
  uint64_t columns = 0;
  uint8_t value_bytes = 0;
  bool transposed = false;  // whether it is stored column by column

  // The tensor's bytes must divide into that many values for each of the slice's experts.
  static Table Of(const Tensor& tensor, const Slice& slice, uint64_t rows, uint64_t columns);

  // Fills `out` with `count` rows, which start `stride` bytes apart.
  absl::Status ReadRows(const TensorStore& store, uint64_t first, uint64_t count, size_t stride,
                        std::span<std::byte> out) const;
  // Fills `out` with the same values in their stored order.
  absl::Status ReadAsStored(const TensorStore& store, uint64_t first, uint64_t count,
                            std::span<std::byte> out) const;

  template <typename Value>
  absl::StatusOr<std::vector<Value>> ReadAsStored(const TensorStore& store, uint64_t first,
                                                  uint64_t count) const {
    std::vector<Value> values(count * columns * value_bytes / sizeof(Value));
    RETURN_IF_ERROR(ReadAsStored(store, first, count, std::as_writable_bytes(std::span(values))));
    return values;
  }
};

// The last two dimensions of a part. They are 0 when it is absent or lacks them.
struct Extent {
  uint64_t rows = 0;
  uint64_t columns = 0;
};
Extent ExtentOf(const Module& module, std::string_view suffix);

}  // namespace conclave::checkpoint
