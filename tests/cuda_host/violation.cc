#include "tests/cuda_host/violation.h"

#include <cstdio>
#include <cstdlib>

#include <sanitizer/common_interface_defs.h>

namespace conclave::kernels::cuda_host {

void ReportViolation(const std::string& message) {
  fmt::print(stderr, "CUDA rule broken: {}\n", message);
  if (Setting("CONCLAVE_CUDA_HOST_TRACE", 1) != 0) __sanitizer_print_stack_trace();
  std::abort();
}

uint64_t Setting(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  if (text == nullptr) return fallback;
  char* end = nullptr;
  const uint64_t value = std::strtoull(text, &end, 10);
  if (end == text || *end != '\0') {
    fmt::print(stderr, "{} must be a whole number\n", name);
    std::abort();
  }
  return value;
}

}  // namespace conclave::kernels::cuda_host
