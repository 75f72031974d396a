#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <fmt/core.h>

namespace conclave::kernels::cuda_host {

[[noreturn]] void ReportViolation(const std::string& message);

// Ends the process with "CUDA rule broken: " and the message, which states the rule and then what
// happened. Real hardware would return an error, hang or corrupt data.
template <typename... Args>
[[noreturn]] void Violation(fmt::format_string<Args...> format, Args&&... args) {
  ReportViolation(fmt::format(format, std::forward<Args>(args)...));
}

// The number in the environment variable `name`, or `fallback` if it is not set.
uint64_t Setting(const char* name, uint64_t fallback);

}  // namespace conclave::kernels::cuda_host
