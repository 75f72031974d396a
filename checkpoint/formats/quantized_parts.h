// What the recognisers of all quantized formats have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/formats/format.h"
#include "checkpoint/formats/table.h"

namespace conclave::checkpoint {

// Fills in a matrix whose format is set and whose values, scales and zero points have their sizes.
// An error needs no module name, which is added.
using Converter = std::function<absl::Status(const TensorStore&, HostMatrix&)>;

// Checks a module's parts one by one, and remembers those that the matrix is made of.
class QuantizedParts {
 public:
  // Both arguments must outlive this object, but not what it returns.
  QuantizedParts(const Module& module, const Slice& slice) : module_(module), slice_(slice) {}

  const Module& module() const { return module_; }
  const Slice& slice() const { return slice_; }

  // A part with one of `types`, in any shape.
  absl::StatusOr<const Module::Part*> Take(std::string_view suffix, std::string_view types);
  // A part that has, for each expert, `shape`. The first dimension gives the table's rows.
  absl::StatusOr<Table> Take(std::string_view suffix, std::string_view types, Shape shape);
  // A part that stores, for each expert, a table of `rows` x `columns` column by column.
  absl::StatusOr<Table> TakeTransposed(std::string_view suffix, std::string_view types,
                                       uint64_t rows, uint64_t columns);
  // Accounts for a part that is not needed, if it is there.
  void Skip(std::string_view suffix);

  Recognized Finish(FormatName name, Encoding encoding, const Grouping& group,
                    Converter convert) &&;

 private:
  const Module& module_;
  const Slice& slice_;
  std::vector<const Tensor*> tensors_;
};

}  // namespace conclave::checkpoint
