// Activation order: a checkpoint may assign inputs to groups in any order. Kernels need each
// group's columns side by side, so the columns are sorted and the inputs permuted to match.
#pragma once

#include <cstdint>
#include <span>

#include <absl/status/status.h>

#include "base/matrix_format.h"

namespace conclave::checkpoint {

// Sorts the codes of a matrix, in which input k belongs to group group_of[k], and sets its input
// order. When they are in order already, the matrix is no longer marked as permuted.
absl::Status SortByGroup(std::span<const int32_t> group_of, HostMatrix& matrix);

}  // namespace conclave::checkpoint
