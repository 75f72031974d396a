// For going through a step without computing it, to learn how much memory it takes.
#pragma once

#include <cstddef>

#include "kernels/device.h"

namespace conclave::kernels {

// Its operations do nothing, and it has no memory to give.
Device& DryDevice();

// Stands for memory that is not there. It is not null, which tells an operation that an operand is
// absent.
std::byte* DryAddress();

}  // namespace conclave::kernels
