// Cuts a weight into one matrix for each head, or each group of heads.
#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "base/matrix_format.h"
#include "kernels/device.h"

namespace conclave::worker {

// `count` runs of `length` rows, which start `stride` apart from row `first` on.
struct RowRuns {
  int count = 0;
  int first = 0;
  int length = 0;
  int stride = 0;
};

// The pieces keep the encoding, and lose nothing.
std::vector<HostMatrix> CutRows(const HostMatrix& matrix, RowRuns runs);

// The transposes of those pieces, as plain floats. `device` does the decoding.
absl::StatusOr<std::vector<HostMatrix>> CutAndTransposeRows(const HostMatrix& matrix, RowRuns runs,
                                                            Encoding encoding,
                                                            kernels::Device& device);

}  // namespace conclave::worker
