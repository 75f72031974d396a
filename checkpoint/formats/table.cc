#include "checkpoint/formats/table.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/formats/repack.h"

namespace conclave::checkpoint {

Table Table::Of(const Tensor& tensor, const Slice& slice, uint64_t rows, uint64_t columns) {
  const uint64_t expert_bytes = tensor.bytes / std::max(slice.experts, 1);
  return {.tensor = &tensor,
          .offset = expert_bytes * slice.expert,
          .rows = rows,
          .columns = columns,
          .value_bytes = static_cast<uint8_t>(expert_bytes / (rows * columns))};
}

absl::Status Table::ReadRows(const TensorStore& store, uint64_t first, uint64_t count,
                             size_t stride, std::span<std::byte> out) const {
  const size_t row_bytes = columns * value_bytes;
  if (transposed) {
    ASSIGN_OR_RETURN(const auto stored, ReadAsStored<std::byte>(store, first, count));
    Transpose({stored.data(), count * value_bytes}, columns, count, value_bytes,
              {out.data(), stride});
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(ReadAsStored(store, first, count, out.first(count * row_bytes)));
  if (stride > row_bytes) {
    for (uint64_t row = count - 1; row > 0; --row) {
      std::memmove(&out[row * stride], &out[row * row_bytes], row_bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status Table::ReadAsStored(const TensorStore& store, uint64_t first, uint64_t count,
                                 std::span<std::byte> out) const {
  if (!transposed || count == rows) {
    return store.Read(*tensor, {.offset = offset + first * columns * value_bytes}, out);
  }
  return store.Read(
      *tensor,
      {.offset = offset + first * value_bytes, .runs = columns, .stride = rows * value_bytes}, out);
}

Extent ExtentOf(const Module& module, std::string_view suffix) {
  const Module::Part* part = module.Find(suffix);
  if (part == nullptr || part->tensor->shape.size() < 2) return {};
  const Shape& shape = part->tensor->shape;
  return {shape[shape.size() - 2], shape.back()};
}

}  // namespace conclave::checkpoint
