// Counts a thread's calls of malloc and its kin, and so of `new`, from any library.
#pragma once

#include <cstdint>

namespace conclave::worker {

// False under a sanitizer, whose allocator cannot be wrapped.
bool CountsAllocations();

// The calling thread's so far. A test may set it back, to leave some out.
int64_t& AllocationCount();

}  // namespace conclave::worker
