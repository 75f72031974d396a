#include "tests/worker/allocation_counter.h"

#include <cerrno>
#include <cstddef>

namespace conclave::worker {

int64_t& AllocationCount() {
  thread_local int64_t count = 0;
  return count;
}

}  // namespace conclave::worker

#if defined(__SANITIZE_ADDRESS__) || defined(_GLIBCXX_TSAN)

bool conclave::worker::CountsAllocations() { return false; }

#else

bool conclave::worker::CountsAllocations() { return true; }

// glibc lets a program replace these, and keeps its own under other names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* memory, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

void* malloc(size_t bytes) noexcept {
  ++conclave::worker::AllocationCount();
  return __libc_malloc(bytes);
}

void* calloc(size_t count, size_t bytes) noexcept {
  ++conclave::worker::AllocationCount();
  return __libc_calloc(count, bytes);
}

void* realloc(void* memory, size_t bytes) noexcept {
  ++conclave::worker::AllocationCount();
  return __libc_realloc(memory, bytes);
}

void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  ++conclave::worker::AllocationCount();
  return __libc_memalign(alignment, bytes);
}

int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = aligned_alloc(alignment, bytes);
  return *memory == nullptr ? ENOMEM : 0;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#endif
