// Cuts a weight into one matrix for each head, or each group of heads.
#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "base/matrix_format.h"
#include "kernels/device.h"
#include "model/common/declarations.h"

namespace conclave::worker {

// The pieces keep the encoding, and lose nothing.
std::vector<HostMatrix> CutRows(const HostMatrix& matrix, model::RowRuns runs);

// The transposes of those pieces, as plain floats. `device` does the decoding.
absl::StatusOr<std::vector<HostMatrix>> CutAndTransposeRows(const HostMatrix& matrix,
                                                            model::RowRuns runs, Encoding encoding,
                                                            kernels::Device& device);

}  // namespace conclave::worker
