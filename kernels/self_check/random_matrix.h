#pragma once

#include <cstdint>

#include "base/matrix_format.h"

namespace conclave::kernels::self_check {

// Weights of the order of 1. Codes, scales, zero points, table and input order are all random, and
// some scales are negative.
HostMatrix RandomHostMatrix(const MatrixFormat& format, uint32_t seed);

}  // namespace conclave::kernels::self_check
